"""Times calls that queue work on a device, eagerly and as CUDA graphs."""

import time
from functools import cache
from statistics import median

import torch

ROUND_SECONDS = 0.005
MAX_ROUND_COUNT = 5
MAX_TOTAL_SECONDS = 0.1  # slow calls get fewer rounds


def synchronize_device(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_round(call, device, call_count=1):
    """Queue the calls back to back and synchronise once; return the seconds per call and the last result."""
    synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        result = call()
    synchronize_device(device)
    return (time.perf_counter() - start) / call_count, result


def time_call(call, device, min_round_count=0):
    """Return the median seconds per warm call over several rounds, and the last result."""
    estimate, result = time_round(call, device)
    round_count = max(min_round_count, min(MAX_ROUND_COUNT, int(MAX_TOTAL_SECONDS / estimate)))
    times = []
    for _ in range(round_count):
        seconds, result = time_round(call, device, max(1, round(ROUND_SECONDS / estimate)))
        times.append(seconds)
    return median(times or [estimate]), result


@cache
def get_capture_stream():
    return torch.cuda.Stream()


def time_graph(call, device):
    """Return the median seconds per replay of the call's CUDA graph, and a replay's result."""
    graph = torch.cuda.CUDAGraph()
    synchronize_device(device)
    # Unlike torch.cuda.graph, this restores the current stream after a failed capture.
    with torch.cuda.stream(get_capture_stream()):
        call()  # libraries allocate a workspace for each stream
        synchronize_device(device)
        torch.cuda.empty_cache()  # the allocator cannot release cached blocks during a capture
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()
    graph.replay()  # the first replay uploads the graph
    result.zero_()
    seconds, _ = time_call(graph.replay, device)
    return seconds, result.clone()
