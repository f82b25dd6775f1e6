// A subproblem's channels within the whole problem's data and squared weights.
#pragma once

#include "common/types.cuh"

namespace rfops {

enum Mode { kForward, kAdjoint, kNormal };

// A channel that stands for a reciprocal pair has two indices; any other has -1 as its second.
struct alignas(16) DataChannel {
  int64_t index, reciprocal_index;
};

template <class R>
struct DataView {
  ComplexSpan<R> values;  // (batch_size, channel_count, frequency_count); empty for the normal operator
  Span<const double> squared_weights;  // empty for ones
  Span<const DataChannel> channels;
  Span<const double> reference_paths;
  int64_t channel_count, frequency_count, weight_item_stride, weight_channel_stride, weight_frequency_stride;
  Mode mode;
  RFOPS_FIELDS(values, squared_weights, channels, reference_paths, channel_count, frequency_count, weight_item_stride,
               weight_channel_stride, weight_frequency_stride, mode)

  __device__ Complex<R> load(int64_t item, DataChannel channel, int64_t frequency) const {
    Complex<R> value = get_element(item, channel.index, frequency);
    if (channel.reciprocal_index >= 0) value += get_element(item, channel.reciprocal_index, frequency);
    return value;
  }

  __device__ void store(int64_t item, DataChannel channel, int64_t frequency, Complex<R> value) const {
    get_element(item, channel.index, frequency) = value;
    if (channel.reciprocal_index >= 0) get_element(item, channel.reciprocal_index, frequency) = value;
  }

  __device__ R get_squared_weight(int64_t item, DataChannel channel, int64_t frequency) const {
    if (!squared_weights.size) return channel.reciprocal_index < 0 ? 1 : 2;
    const int64_t first = item * weight_item_stride + frequency * weight_frequency_stride;
    const double weight = squared_weights[first + channel.index * weight_channel_stride];
    return R(channel.reciprocal_index < 0 ? weight : weight + squared_weights[first + channel.reciprocal_index * weight_channel_stride]);
  }

 private:
  __device__ Complex<R>& get_element(int64_t item, int64_t channel, int64_t frequency) const {
    return values[(item * channel_count + channel) * frequency_count + frequency];
  }
};

}  // namespace rfops
