GEMS=$ENVIRONMENT/gems
export GEM_HOME=$GEMS BUNDLE_RETRY=0 BUNDLE_SILENCE_ROOT_WARNING=1
# A gemspec often lists its files with git.
git init -q && git add -A

# The tests may need no gem but those that come with Ruby.
resolve() {
    if [[ -e Gemfile ]] && { bundle install --quiet || { rm -f Gemfile.lock && bundle install --quiet; }; }; then
        cp Gemfile.lock "$CONTEXT"
    fi
}

install() {
    [[ -e $CONTEXT/Gemfile.lock ]] || return 0
    [[ -e Gemfile.lock ]] || cp "$CONTEXT/Gemfile.lock" "$ENVIRONMENT/generated"
    cp "$CONTEXT/Gemfile.lock" .
    bundle install --quiet
    local program
    for program in ruby bundle rake rspec; do
        wrap $program "export GEM_PATH=$GEMS: PATH=$GEMS/bin:\$PATH"
    done
}
