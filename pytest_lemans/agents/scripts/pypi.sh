# Installs a package of PyPI into $INSTALL_DIR/package, on a Python that suits it. uv finds one, or downloads it.

pip_setting() {
    { python3 -m pip config list 2>/dev/null || :; } | sed -n "s/^[^.]*\.$1='\(.*\)'$/\1/p" | tail -n 1
}

# uv reads none of pip's settings, and behind a mirror it needs the same ones.
follow_pip() {
    local index=${UV_DEFAULT_INDEX:-${UV_INDEX_URL:-${PIP_INDEX_URL:-$(pip_setting index-url)}}}
    local certificates=${SSL_CERT_FILE:-${PIP_CERT:-$(pip_setting cert)}}
    certificates=${certificates:-/etc/ssl/certs/ca-certificates.crt}
    [[ -z $index ]] || export UV_DEFAULT_INDEX=$index
    [[ ! -f $certificates ]] || export SSL_CERT_FILE=$certificates PIP_CERT=$certificates
}

provide_uv() {
    type -P uv >/dev/null && return
    PATH=$TMPDIR/tool/bin:$PATH
    if python3 -m pip --version &>/dev/null; then
        python3 -m pip install --quiet --target "$TMPDIR/tool" uv
    elif type -P curl >/dev/null; then
        curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$TMPDIR/tool/bin sh
    else
        echo "The image has no uv, pip or curl with which to install the agent. Add one to it, or to setup."
        return 1
    fi
}

# install_package REQUIREMENT PYTHON MODULES
install_package() {
    local python=$INSTALL_DIR/package/bin/python
    # Away from the task's own uv.toml and .python-version.
    cd "$TMPDIR"
    follow_pip
    provide_uv
    uv venv --quiet --no-project --python "$2" "$INSTALL_DIR/package"
    UV_COMPILE_BYTECODE=0 uv pip install --quiet --python "$python" "$1"
    # This compiles only what it loads, which is a small part. Another version may have other modules.
    HOME=$TMPDIR LITELLM_LOCAL_MODEL_COST_MAP=True "$python" -Ic "import $3" >/dev/null || :
}
