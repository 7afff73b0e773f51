export npm_config_audit=false npm_config_fund=false npm_config_update_notifier=false npm_config_fetch_retries=0

# The tests may need none of the packages, as with Node's own runner.
resolve() {
    if npm install --package-lock-only --package-lock --legacy-peer-deps --ignore-scripts; then
        cp package-lock.json "$CONTEXT"
    fi
}

install() {
    [[ -e $CONTEXT/package-lock.json ]] || return 0
    cp "$CONTEXT/package-lock.json" .
    npm ci --legacy-peer-deps --ignore-scripts
    [[ -d node_modules ]] || return 0
    npm rebuild
    local link
    # Those of a workspace's own packages.
    find node_modules -maxdepth 2 -type l ! -path '*/.bin/*' | while read -r link; do
        ln -sfn "$(realpath "$link")" "$link"
    done
    mv node_modules "$ENVIRONMENT"
    ln -s "$ENVIRONMENT/node_modules" "$ENVIRONMENT/generated/node_modules"
}
