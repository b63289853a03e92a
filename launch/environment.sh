# shellcheck shell=bash
# Sourced by the other scripts. `use_environment [EXTRA]` activates .venv, or $RFS_DIST_VENV,
# and first creates or updates it if the project's requirements have changed.
# RFS_DIST_VENV=none installs nothing, and uses the environment that is active.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Prints the torch version that this machine's GPUs need, if it differs from constraints.txt. That
# build uses CUDA 13, which needs driver 580 and does not support GPUs before Turing.
select_torch_version() {
    local driver capability
    IFS=', ' read -r driver capability < <(
        nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null
    ) || return 1
    [[ $driver =~ ^[0-9]+\. && $capability =~ ^[0-9]+\.[0-9]$ ]] || return 1
    if ((${driver%%.*} < 580 && ${capability/./} >= 100)); then
        echo unsupported # the build for CUDA 12 stops at Hopper
    elif ((${driver%%.*} < 580 || ${capability/./} < 75)); then
        echo 2.14.1+cu126
    fi
}

print_constraints() {
    local torch_version=$1
    if [[ -z $torch_version ]]; then
        cat "$root/launch/constraints.txt"
        return
    fi
    # Each torch version depends on a specific Triton.
    sed -e "s/^torch==.*/torch==$torch_version/" -e '/^triton==/d' \
        "$root/launch/constraints.txt"
    if [[ $torch_version == *+* ]]; then # a build that PyPI does not have
        echo "--extra-index-url https://download.pytorch.org/whl/${torch_version#*+}"
    fi
}

validate_python() {
    local interpreter=$1 hint=$2
    if ! "$interpreter" -c 'import sys; sys.exit(sys.version_info < (3, 15))'; then
        echo "error: rfs_dist needs Python 3.15 or later, which $interpreter is not. $hint" >&2
        return 1
    fi
}

use_environment() {
    local extra=${1:-} venv=${RFS_DIST_VENV:-$root/.venv}
    local checksum expected_stamp stamp_file torch_version
    [[ $venv == none ]] && return
    stamp_file=$venv/.installed${extra:+-$extra}
    # A login node has no driver, so it keeps the version that a compute node selected.
    torch_version=${RFS_DIST_TORCH:-$(
        select_torch_version || cat "$venv/.torch" 2>/dev/null || true
    )}
    if [[ $torch_version == unsupported ]]; then
        echo "error: torch needs NVIDIA's driver 580 or later for a Blackwell GPU." \
            "Update the driver, or name another build in RFS_DIST_TORCH." >&2
        return 1
    fi
    checksum=$(cat "$root/pyproject.toml" "$root/launch/constraints.txt" | cksum)
    expected_stamp="$root $torch_version $checksum"
    if [[ ! -f $stamp_file || $(<"$stamp_file") != "$expected_stamp" ]]; then
        if [[ -x $venv/bin/pip ]]; then
            validate_python "$venv/bin/python" "Delete $venv, or set RFS_DIST_VENV." || return
        else
            validate_python "${PYTHON:-python3}" "Set PYTHON to one." || return
            "${PYTHON:-python3}" -m venv "$venv"
        fi
        echo "Installing into $venv. This happens once, and takes a few minutes." >&2
        print_constraints "$torch_version" >"$venv/constraints.txt"
        if ! "$venv/bin/python" -m pip install --constraint "$venv/constraints.txt" \
            --editable "$root${extra:+[$extra]}" >"$venv/install.log" 2>&1; then
            tail -n 20 "$venv/install.log" >&2
            echo "error: the installation failed. $venv/install.log has the details." >&2
            return 1
        fi
        echo "$torch_version" >"$venv/.torch"
        echo "$expected_stamp" >"$stamp_file"
        echo "$expected_stamp" >"$venv/.installed"
    fi
    export PATH="$venv/bin:$PATH"
}
