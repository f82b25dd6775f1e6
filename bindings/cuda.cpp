// Exposes the CUDA programs. Parameters arrive as dictionaries and streams as integers, so torch is not linked.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "api.h"

namespace py = pybind11;
using namespace rfops;

namespace {

// Makes a device current, and afterwards the one that was.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check_status(cudaGetDevice(&previous_), "querying the device");
    if (previous_ != device_) check_status(cudaSetDevice(device_), "selecting a device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

class DictionaryReader : public ParamReader {
 public:
  explicit DictionaryReader(py::dict fields) : fields_(std::move(fields)) {}

  int64_t read_integer(const std::string& name) const override { return read<int64_t>(name); }
  double read_real(const std::string& name) const override { return read<double>(name); }
  std::vector<double> read_reals(const std::string& name) const override { return read<std::vector<double>>(name); }
  BufferReference read_buffer(const std::string& name) const override {
    const auto [slot, offset, byte_count] = read<std::tuple<int, int64_t, int64_t>>(name);
    return {slot, offset, byte_count};
  }
  std::unique_ptr<ParamReader> read_struct(const std::string& name) const override {
    return std::make_unique<DictionaryReader>(read<py::dict>(name));
  }

 private:
  py::dict fields_;

  template <class T>
  T read(const std::string& name) const {
    if (!fields_.contains(name))
      throw std::invalid_argument("the rfops CUDA module expects a parameter named " + name + ": rebuild it");
    return fields_[name.c_str()].cast<T>();
  }
};

cudaStream_t to_stream(uintptr_t handle) { return reinterpret_cast<cudaStream_t>(handle); }

int get_device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_status(cudaDeviceGetAttribute(&value, attribute, device), "querying the device");
  return value;
}

}  // namespace

PYBIND11_MODULE(_cuda_kernels, module) {
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init<>())
      .def("add_kernel",
           [](Program& program, const std::string& name, py::dict params, bool is_double, int device) {
             const DeviceGuard guard(device);
             program.add_kernel(name, DictionaryReader(params), is_double);
           })
      .def("add_loop",
           [](Program& program, std::shared_ptr<Program> body, int64_t iteration_count,
              const std::vector<std::tuple<int, int, int64_t, int64_t>>& tuples) {
             std::vector<SlotBinding> bindings;
             for (const auto& [slot, source_slot, offset, stride] : tuples) bindings.push_back({slot, source_slot, offset, stride});
             program.add_loop(body, iteration_count, bindings);
           })
      .def("add_callback", &Program::add_callback)
      .def_property_readonly("launch_count", &Program::get_launch_count)
      // Returns whether a graph is capturing the stream.
      .def("run", [](const Program& program, const std::vector<uintptr_t>& addresses, int device, uintptr_t stream,
                     const Callback& callback) {
        RunContext context{{}, to_stream(stream), callback};
        std::copy_n(addresses.begin(), std::min(addresses.size(), context.addresses.size()), context.addresses.begin());
        const py::gil_scoped_release release;  // a launch blocks while the device's queue is full
        const DeviceGuard guard(device);
        program.run(context);
        return is_capturing(context.stream);
      });

  py::class_<GraphReferences>(module, "GraphReferences", py::module_local())
      .def(py::init<>())
      .def("add_capture",
           [](GraphReferences& references, int device, uintptr_t stream) {
             const DeviceGuard guard(device);
             return references.add_capture(to_stream(stream));
           })
      .def_property_readonly("is_referenced", &GraphReferences::is_referenced);

  module.attr("WARP_SIZE") = kWarpSize;
  module.attr("THREAD_TILE") = kThreadTile;
  module.attr("INTERPOLATE_GROUP") = kInterpolateGroup;
  module.attr("SPREAD_WINDOW") = kSpreadWindow;
  module.attr("SPREAD_TILE_SINGLE") = kSpreadWarpsSingle * kSpreadWarpVoxels;
  module.attr("SPREAD_TILE_DOUBLE") = kSpreadWarpsDouble * kSpreadWarpVoxels;
  module.attr("WINDOW_COLUMNS") = kWindowColumns;
  module.attr("WINDOW_MAX_ROWS") = kWindowMaxRows;
  module.attr("WINDOW_THREAD_VOXELS") = kWindowThreadVoxels;
  module.attr("WINDOW_ANTENNAS") = kWindowAntennas;
  module.attr("WINDOW_MAX_GROUPS") = kWindowMaxGroups;
  module.attr("TENSOR_SIDE") = kTensorSide;
  module.attr("TENSOR_STAGE") = kTensorStage;
  module.attr("RESAMPLE_WARPS") = kResampleWarps;
  module.attr("CG_THREADS") = kCgThreads;
  module.attr("CG_MAX_SUMS") = kCgMaxSums;
  module.attr("CG_STATE_BYTES") = kCgStateBytes;
  module.attr("CG_BACKWARD_STATE_BYTES") = kCgBackwardStateBytes;
  module.attr("RUNTIME_VERSION") = CUDART_VERSION;
  module.attr("ARCHITECTURES") = RFOPS_ARCHITECTURES;

  module.def("get_device_count", [] {
    int count = 0;
    check_status(cudaGetDeviceCount(&count), "counting the devices");
    return count;
  });
  module.def("get_multiprocessor_count", [](int device) { return get_device_attribute(cudaDevAttrMultiProcessorCount, device); });
  module.def("get_shared_memory_limit", [](int device) { return get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device); });
}
