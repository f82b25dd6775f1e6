#!/usr/bin/env bash
# Sets up an environment with this checkout, then runs one task: demo, test, bench, evidence, lint, docs or gpu.
# Further arguments go to the task. TORCH names a torch requirement, and RFOPS_VENV replaces .venv.
# gpu takes the stages tests, sanitize, tune and bench; STAGE_TIMEOUT replaces their timeouts, in seconds.
set -euo pipefail
task=${1:?usage: ./dev.sh demo|test|bench|evidence|lint|docs|gpu [ARGUMENT ...]}
shift
root=$(cd "$(dirname "$0")" && pwd)
venv=${RFOPS_VENV:-$root/.venv}
bin=$venv/bin
# One set for three tasks, as each new set rebuilds the native code.
development_extras=test,lint,docs
# pip compiles no bytecode here, so without a cache each process would compile torch again.
unset PYTHONDONTWRITEBYTECODE

# Prints what an editable install depends on: the native sources, the list of packages and the build options.
list_build_inputs() {
  find pyproject.toml bindings kernels -type f | sort | xargs cat
  find rfops -name __init__.py | sort
  echo "${TORCH:-}" "${RFOPS_CUDA:-}" "${RFOPS_NVCC:-}" "${CUDAARCHS:-}"
}

install_checkout() {
  [ -x "$bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
  # The stamp has a line for each set of extras that was installed with the current build.
  local stamp=$venv/build-stamp checksum
  checksum=$(cd "$root" && list_build_inputs | cksum)
  grep -qsxF "$checksum [$1]" "$stamp" && return
  "$bin/python" -m pip install --quiet --no-compile ${TORCH:+"$TORCH"} --editable "$root${1:+[$1]}"
  grep -qsF "$checksum [" "$stamp" || : >"$stamp"
  echo "$checksum [$1]" >>"$stamp"
}

# Needs no network: a separate environment inherits the current Python's packages and build tools.
run_gpu_build() {
  "${PYTHON:-python3}" -m venv --without-pip build/gpu
  "${PYTHON:-python3}" -c 'import site; print(*site.getsitepackages(), sep="\n")' \
    >"$("$gpu_python" -c 'import site; print(site.getsitepackages()[0])')/inherited.pth"
  RFOPS_CUDA=ON CUDAARCHS=${CUDAARCHS:-native} CMAKE_BUILD_PARALLEL_LEVEL=$(getconf _NPROCESSORS_ONLN) \
    "$gpu_python" -m pip install --quiet --no-index --no-deps --no-build-isolation --editable .
  "$gpu_python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
  "$gpu_python" -m rfops info
}

# Runs a command that ends in pytest's arguments, with two CPU threads for each process.
run_gpu_pytest() {
  # pytest-benchmark warns under xdist, and warnings are errors. The ignored files have no GPU tests, and
  # import packages that an offline machine may lack.
  OMP_NUM_THREADS=2 MKL_NUM_THREADS=2 OPENBLAS_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
    "$@" -p no:benchmark --quiet --tb short --continue-on-collection-errors \
    --ignore=tests/{cli,io,losses,training}
}

run_gpu_tests() {
  run_gpu_pytest "$gpu_python" -m pytest --numprocesses 8 --dist worksteal -m gpu
}

run_gpu_sanitize() {
  local tool pid pids=() status=0
  for tool in memcheck racecheck; do
    # The caching allocator would hide accesses past a tensor's end.
    (PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_gpu_pytest \
      compute-sanitizer --tool $tool --error-exitcode 1 --kernel-name kns=rfops \
      "$gpu_python" -m pytest -m "gpu and sanitized" 2>&1 | sed -u "s/^/$tool: /") &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
  return $status
}

run_gpu_tune() { "$gpu_python" -m bench.fit_cuda_cost_model; }

run_gpu_bench() { "$gpu_python" -m bench.gpu; }

case $task in
demo)
  install_checkout ""
  "$bin/rfops" demo "$@"
  ;;
test)
  install_checkout $development_extras
  cd "$root"
  # Idle threads that spin would take the other worker's core.
  OMP_WAIT_POLICY=passive "$bin/python" -m pytest --numprocesses 2 --dist worksteal "$@"
  ;;
bench)
  install_checkout bench
  cd "$root"
  # These variables would restrict NumPy, and so the baselines, to an older processor's kernels.
  env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE "$bin/python" -m pytest bench --quiet --benchmark-quiet "$@"
  ;;
evidence)
  install_checkout bench
  cd "$root"
  "$bin/python" -m bench.learning
  ;;
lint)
  install_checkout $development_extras
  cd "$root"
  "$bin/ruff" check
  "$bin/ruff" format --check
  "$bin/lint-imports" --no-cache
  "$bin/mypy"
  ;;
docs)
  install_checkout $development_extras
  cd "$root"
  "$bin/sphinx-build" -W --keep-going --quiet "$@" docs build/docs
  ;;
gpu)
  cd "$root"
  # Seconds. With the five that a stage gets to exit, they add up to under ten minutes.
  declare -A timeouts=([build]=100 [tests]=170 [sanitize]=110 [tune]=70 [bench]=120)
  stages=${*:-tests sanitize tune bench}
  for stage in $stages; do
    [ -n "${timeouts[$stage]:-}" ] || { echo "unknown stage: $stage" >&2 && exit 2; }
  done
  export gpu_python=$root/build/gpu/bin/python PYTHONUNBUFFERED=1
  export -f run_gpu_{build,tests,sanitize,tune,bench,pytest}
  summary= exit_status=0
  # timeout starts a process group, which the terminal's interrupt does not reach.
  trap 'kill $! 2>/dev/null; exit 130' INT TERM
  for stage in build ${stages//build/}; do
    echo "== $stage"
    start=$SECONDS status=0
    timeout --kill-after 5 "${STAGE_TIMEOUT:-${timeouts[$stage]}}" bash -euo pipefail -c "run_gpu_$stage" &
    wait $! || status=$?
    case $status in
    0) result=passed ;;
    124) result="timed out" exit_status=1 ;;
    *) result="failed ($status)" exit_status=1 ;;
    esac
    summary+=$(printf '\n%-9s %-13s %3d s' "$stage" "$result" $((SECONDS - start)))
    [ "$stage" != build ] || [ $status = 0 ] || break
  done
  echo "== summary$summary"
  exit $exit_status
  ;;
*)
  echo "unknown task: $task" >&2
  exit 2
  ;;
esac
