// Runs programs, and tracks the graphs that capture them. This file has no device code.
#include <map>
#include <stdexcept>

#include "api.h"

namespace rfops {
namespace {

std::map<std::string, StepFactory>& get_factories() {
  static std::map<std::string, StepFactory> factories;
  return factories;
}

cudaGraph_t get_capturing_graph(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  check_status(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "querying a stream's capture");
  return status == cudaStreamCaptureStatusActive ? graph : nullptr;
}

}  // namespace

void check_status(cudaError_t status, const char* operation) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later call would report it again
  throw std::runtime_error(std::string(operation) + " failed: " + cudaGetErrorString(status));
}

bool register_kernel(const char* name, StepFactory factory) { return get_factories().emplace(name, factory).second; }

void Program::add_kernel(const std::string& name, const ParamReader& params, bool is_double) {
  const auto entry = get_factories().find(name);
  if (entry == get_factories().end())
    throw std::invalid_argument("the rfops CUDA module has no kernel named " + name + ": rebuild it");
  steps_.push_back(entry->second(params, is_double));
  ++launch_count_;
}

void Program::add_loop(std::shared_ptr<const Program> body, int64_t iteration_count, std::vector<SlotBinding> bindings) {
  launch_count_ += iteration_count * body->launch_count_;
  steps_.push_back([=](const RunContext& context) {
    RunContext bound = context;
    for (int64_t iteration = 0; iteration < iteration_count; ++iteration) {
      for (const SlotBinding& binding : bindings)
        bound.addresses.at(binding.slot) = context.addresses.at(binding.source_slot) + binding.offset + iteration * binding.stride;
      body->run(bound);
    }
  });
}

void Program::add_callback() {
  steps_.push_back([](const RunContext& context) { context.callback(context.addresses); });
}

void Program::run(const RunContext& context) const {
  for (const Step& step : steps_) step(context);
}

bool is_capturing(cudaStream_t stream) { return get_capturing_graph(stream); }

bool GraphReferences::add_capture(cudaStream_t stream) {
  const cudaGraph_t graph = get_capturing_graph(stream);
  if (!graph) return false;
  using Count = decltype(count_);
  // The driver calls this on a thread of its own, once the graph and its executables are destroyed and idle.
  const auto release = [](void* pointer) { --**std::unique_ptr<Count>(static_cast<Count*>(pointer)); };
  auto count = std::make_unique<Count>(count_);
  cudaUserObject_t object;
  check_status(cudaUserObjectCreate(&object, count.get(), release, 1, cudaUserObjectNoDestructorSync), "creating a user object");
  ++**count.release();
  check_status(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "attaching a user object to a graph");
  return true;
}

}  // namespace rfops
