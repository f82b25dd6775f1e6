// The interface of the CUDA back end: programs of kernel launches, prepared once and run many times.
//
// A buffer is an offset from one of a few base addresses, the slots, which are given when a program runs.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace rfops {

constexpr int kSlotCount = 16;
using Addresses = std::array<uintptr_t, kSlotCount>;

struct BufferReference {
  int slot;
  int64_t offset, byte_count;
};

// Reads a kernel's parameters by field name, and throws if one is missing.
class ParamReader {
 public:
  virtual ~ParamReader() = default;
  virtual int64_t read_integer(const std::string& name) const = 0;
  virtual double read_real(const std::string& name) const = 0;
  virtual std::vector<double> read_reals(const std::string& name) const = 0;
  virtual BufferReference read_buffer(const std::string& name) const = 0;
  virtual std::unique_ptr<ParamReader> read_struct(const std::string& name) const = 0;
};

// Applies an operator that is not a program, such as a stack, to the buffers at the given addresses.
using Callback = std::function<void(const Addresses&)>;

struct RunContext {
  Addresses addresses;
  cudaStream_t stream;
  const Callback& callback;
};

using Step = std::function<void(const RunContext&)>;
using StepFactory = Step (*)(const ParamReader&, bool is_double);

bool register_kernel(const char* name, StepFactory factory);

// In iteration i of a loop, the body's `slot` is the caller's `source_slot` plus `offset + i * stride` bytes.
struct SlotBinding {
  int slot, source_slot;
  int64_t offset, stride;
};

class Program {
 public:
  void add_kernel(const std::string& name, const ParamReader& params, bool is_double);
  void add_loop(std::shared_ptr<const Program> body, int64_t iteration_count, std::vector<SlotBinding> bindings);
  void add_callback();
  void run(const RunContext& context) const;
  int64_t get_launch_count() const { return launch_count_; }

 private:
  std::vector<Step> steps_;
  int64_t launch_count_ = 0;
};

// Counts the captured graphs, and their executables, that still use some resource.
class GraphReferences {
 public:
  // Adds the graph that `stream` is capturing, if there is one.
  bool add_capture(cudaStream_t stream);
  bool is_referenced() const { return *count_ > 0; }

 private:
  std::shared_ptr<std::atomic<int64_t>> count_ = std::make_shared<std::atomic<int64_t>>(0);
};

bool is_capturing(cudaStream_t stream);
void check_status(cudaError_t status, const char* operation);

// Sizes that the planner needs.
constexpr int kWarpSize = 32;
constexpr int kThreadTile = 128;       // voxels in a tile of the kernels that have a thread for each voxel
constexpr int kInterpolateGroup = 4;   // batch items that share a thread of `interpolate`
constexpr int kSpreadWindow = 32;      // bins that a thread of `spread` holds at once
constexpr int kSpreadWarpVoxels = 64;
constexpr int kSpreadWarpsSingle = 4, kSpreadWarpsDouble = 2;
constexpr int kWindowColumns = 16;     // channels in a row of the window kernels' shared memory
constexpr int kWindowMaxRows = 1024;
constexpr int kWindowThreadVoxels = 4;
constexpr int kWindowAntennas = 64;    // in a channel block; receivers start at the middle
constexpr int kWindowMaxGroups = 8;
constexpr int kTensorSide = 64;        // antennas on each side of a block of the tensor-core kernels
constexpr int kTensorStage = 32;       // voxels that share a scale in their forward
constexpr int kResampleLines = 32, kResampleWarps = 8;
constexpr int kCgThreads = 512, kCgMaxSums = 9, kCgStateBytes = 136, kCgBackwardStateBytes = 80;

}  // namespace rfops
