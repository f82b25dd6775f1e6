// Turns named parameters into a step that launches a kernel.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <type_traits>

#include "common/types.cuh"

namespace rfops {

template <class Params>
struct Launch {
  void (*kernel)(Params);
  int64_t block_count;
  int thread_count;
  int64_t shared_bytes = 0;
};

// Fills a parameter struct, and records where its pointers must be offset by a slot's address.
class ParamLoader {
 public:
  struct Relocation {
    ptrdiff_t position;
    int slot;
  };
  std::vector<Relocation> relocations;

  template <class Params>
  ParamLoader(const ParamReader& reader, Params& params) : origin_(reinterpret_cast<char*>(&params)) {
    load_fields(reader, params);
  }

 private:
  char* origin_;

  template <class Struct>
  void load_fields(const ParamReader& reader, Struct& target) {
    std::istringstream names(Struct::get_field_names());
    std::string name;
    std::apply([&](auto&... fields) { ((std::getline(names >> std::ws, name, ','), load(reader, name, fields)), ...); },
               target.get_fields());
  }

  template <class T>
  void load(const ParamReader& reader, const std::string& name, T& field) {
    if constexpr (std::is_floating_point_v<T>) {
      field = T(reader.read_real(name));
    } else if constexpr (std::is_class_v<T>) {
      load_fields(*reader.read_struct(name), field);
    } else {
      const int64_t value = reader.read_integer(name);
      field = T(value);
      if (int64_t(field) != value) throw std::overflow_error(name + " is too large for a kernel: " + std::to_string(value));
    }
  }

  template <class T>
  void load(const ParamReader& reader, const std::string& name, Span<T>& field) {
    const BufferReference buffer = reader.read_buffer(name);
    if (buffer.slot < 0 || buffer.slot >= kSlotCount || buffer.byte_count % sizeof(T) || buffer.offset % alignof(T))
      throw std::invalid_argument(name + " is not a buffer of " + std::to_string(sizeof(T)) + "-byte elements");
    field = {reinterpret_cast<T*>(buffer.offset), buffer.byte_count / int64_t(sizeof(T))};
    relocations.push_back({reinterpret_cast<char*>(&field.data) - origin_, buffer.slot});
  }

  template <class R, int Size>
  void load(const ParamReader& reader, const std::string& name, Constants<R, Size>& field) {
    const std::vector<double> values = reader.read_reals(name);
    if (values.size() > Size) throw std::invalid_argument(name + " must have at most " + std::to_string(Size) + " values");
    std::copy(values.begin(), values.end(), field.values);
  }
};

// Allows the kernel all of the device's shared memory, and returns whether it calls griddepcontrol.wait.
template <class Params>
bool prepare_kernel(const Launch<Params>& launch) {
  cudaFuncAttributes attributes;
  int device, shared_limit, driver_version;
  check_status(cudaFuncGetAttributes(&attributes, launch.kernel), "loading an rfops kernel");
  if (launch.shared_bytes) {
    check_status(cudaGetDevice(&device), "querying the device");
    check_status(cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "querying the device");
    check_status(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      shared_limit - int(attributes.sharedSizeBytes)),
                 "reserving shared memory");
  }
  check_status(cudaDriverGetVersion(&driver_version), "querying the driver");
  // Before CUDA 12.3, a graph cannot capture such a launch.
  return attributes.ptxVersion >= 90 && std::min(driver_version, CUDART_VERSION) >= 12030;
}

// `Params::configure` selects the kernel and its grid.
template <class Params>
Step create_step(const ParamReader& reader) {
  Params params{};
  const auto relocations = ParamLoader(reader, params).relocations;
  const Launch<Params> launch = params.configure();
  if (launch.block_count > std::numeric_limits<int>::max())
    throw std::overflow_error("a kernel needs too many blocks: " + std::to_string(launch.block_count));
  const bool may_start_early = prepare_kernel(launch);
  return [=](const RunContext& context) {
    Params bound = params;
    for (const auto [position, slot] : relocations) {
      uintptr_t pointer;
      std::memcpy(&pointer, reinterpret_cast<char*>(&bound) + position, sizeof pointer);
      pointer += context.addresses[slot];
      std::memcpy(reinterpret_cast<char*>(&bound) + position, &pointer, sizeof pointer);
    }
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(unsigned(launch.block_count)), dim3(launch.thread_count), size_t(launch.shared_bytes),
                                    context.stream, &attribute, may_start_early};
    check_status(cudaLaunchKernelEx(&config, launch.kernel, bound), "launching an rfops kernel");
  };
}

#define RFOPS_REGISTER_KERNEL(name, SingleParams, DoubleParams)                                           \
  const bool is_##name##_registered = register_kernel(#name, [](const ParamReader& reader, bool is_double) { \
    return is_double ? create_step<DoubleParams>(reader) : create_step<SingleParams>(reader);             \
  })

}  // namespace rfops
