# Runs an agent's `install` so that the usual installers write below $INSTALL_DIR, and leave the task's own tools alone.

# Debian's Python cannot put pip into a virtual environment without a further package, so its own is copied there.
make_environment() {
    local pip
    python3 -m venv --without-pip "$1" &>/dev/null || return 0
    if pip=$(python3 -Ic 'import pip; print(pip.__path__[0])' 2>/dev/null); then
        cp -RL "$pip" "$1"/lib/*/site-packages
    else
        "$1/bin/python" -m ensurepip &>/dev/null
    fi
    printf '#!/bin/sh\nexec %s -m pip "$@"\n' "$1/bin/python" | tee "$1/bin/pip" >"$1/bin/pip3"
    chmod +x "$1"/bin/pip*
    export VIRTUAL_ENV=$1 PATH=$1/bin:$PATH
}

# Its programs join the others, all but Python's own. One that got no package goes.
publish_environment() {
    local path packages=
    for path in "$1"/lib/*/site-packages/*-info; do
        [[ ${path##*/} == pip-* || ${path##*/} == setuptools-* ]] || packages=1
    done
    [[ $packages ]] || { rm -rf "$1"; return; }
    for path in "$1"/bin/*; do
        [[ ! -x $path || ${path##*/} =~ ^(python|pip)[0-9.]*$ || -e $INSTALL_DIR/bin/${path##*/} ]] ||
            ln -s "$path" "$INSTALL_DIR/bin" || return
    done
    # Python finds its environment only if it is called by its whole path.
    mkdir "$1/launchers" &&
        printf '#!/bin/sh\nexec %s "$@"\n' "$1/bin/python" | tee "$1/launchers/python" >"$1/launchers/python3" &&
        chmod +x "$1"/launchers/*
}

# install_agent TEXT
install_agent() {
    local bin=$INSTALL_DIR/bin scratch=$INSTALL_DIR/scratch
    shopt -s nullglob
    umask 022
    mkdir -p "$bin" "$scratch" || return
    unset PIP_USER PIP_TARGET PIP_PREFIX PYTHONDONTWRITEBYTECODE UV_SYSTEM_PYTHON
    export INSTALL_DIR PATH=$bin:$PATH TMPDIR=$scratch XDG_CACHE_HOME=$scratch XDG_STATE_HOME=$scratch XDG_BIN_HOME=$bin
    export UV_TOOL_DIR=$INSTALL_DIR/uv/tools UV_PYTHON_INSTALL_DIR=$INSTALL_DIR/uv/python UV_TOOL_BIN_DIR=$bin
    # The folder will be read-only, so Python could never keep what it compiles.
    export UV_PYTHON_BIN_DIR=$scratch UV_CACHE_DIR=$scratch/uv UV_COMPILE_BYTECODE=1
    export PIPX_HOME=$INSTALL_DIR/pipx PIPX_BIN_DIR=$bin PIPX_MAN_DIR=$scratch
    export npm_config_prefix=$INSTALL_DIR npm_config_cache=$scratch/npm CARGO_INSTALL_ROOT=$INSTALL_DIR GOBIN=$bin
    make_environment "$INSTALL_DIR/venv"
    (
        shopt -u nullglob
        set -eo pipefail
        eval -- "$1"
    )
    # Tested in any other way, the subshell would go on after a failure.
    local status=$?
    ((status == 0)) || return "$status"
    publish_environment "$INSTALL_DIR/venv" && chmod -R u+w,a+rX,ug-s "$INSTALL_DIR" && rm -rf "$scratch"
}
