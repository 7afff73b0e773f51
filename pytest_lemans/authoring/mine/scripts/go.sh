export GOMODCACHE=$ENVIRONMENT/modules GOCACHE=$ENVIRONMENT/go-cache GOTOOLCHAIN=local GOFLAGS=-modcacherw

# go.sum has pinned every version.
resolve() { go version; }

install() {
    [[ -d vendor ]] || go mod download
    local others='{{if not (and .Module .Module.Main)}}{{if not .ForTest}}{{.ImportPath}}{{end}}{{end}}'
    go list -e -deps -test -f "$others" ./... | grep -v '\.test$' | xargs -r go build || true
    mkdir -p "$GOCACHE"
    wrap go "$(own_copy go-cache)
export GOMODCACHE=$GOMODCACHE GOCACHE=/var/lib/lemans/go-cache GOTOOLCHAIN=local GOPROXY=off"
}
