# Functions on the virtual environments in $scratch, for .ci/run and .ci/installs.

# pip compiles no bytecode here, so without a cache each process would compile torch again.
unset PYTHONDONTWRITEBYTECODE

get_site_packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

install_into() { "$scratch/tools/bin/python" -m pip --python "$1" install --quiet --no-compile "${@:2}"; }

# Creates an environment that inherits the package's requirements.
create_environment() {
  python3 -m venv "$@"
  get_site_packages "$scratch/required" >"$(get_site_packages "$1")/required.pth"
}
