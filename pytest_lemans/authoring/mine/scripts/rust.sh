export CARGO_HOME=$ENVIRONMENT/cargo CARGO_TARGET_DIR=$ENVIRONMENT/target
SETTINGS='export CARGO_PROFILE_DEV_DEBUG=0 CARGO_PROFILE_TEST_DEBUG=0 CARGO_INCREMENTAL=0
# Whatever version the project names, no other can be downloaded.
! type -P rustup >/dev/null || export RUSTUP_TOOLCHAIN=$(cd / && rustup default | cut -d" " -f1)'
eval "$SETTINGS"

resolve() {
    CARGO_RESOLVER_INCOMPATIBLE_RUST_VERSIONS=fallback cargo fetch --quiet
    cp Cargo.lock "$CONTEXT"
}

install() {
    [[ -e Cargo.lock ]] || cp "$CONTEXT/Cargo.lock" "$ENVIRONMENT/generated"
    cp "$CONTEXT/Cargo.lock" .
    cargo fetch --quiet
    cargo test --quiet --workspace --no-run || true
    cargo tree --workspace --depth 0 --prefix none | while read -r name version _; do
        [[ -z $name ]] || cargo clean --quiet -p "$name@${version#v}"
    done
    mkdir -p "$CARGO_TARGET_DIR"
    chmod -R a+rX "$ENVIRONMENT"
    wrap cargo "$SETTINGS
$(own_copy target)
export CARGO_HOME=$CARGO_HOME CARGO_NET_OFFLINE=true CARGO_TARGET_DIR=/var/lib/lemans/target"
}
