# Records the workdir as git trees. Run in the workdir; nothing of its own repository is read.
set -e
store=/var/lib/lemans/git
export GIT_DIR=$store/state GIT_WORK_TREE=$PWD GIT_OBJECT_DIRECTORY=$store/objects
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 HOME=/dev/null XDG_CONFIG_HOME=/dev/null

# The agent can write here, so everything but the objects is made anew.
rm -rf "$GIT_DIR"
mkdir -p "$GIT_DIR/refs" "$GIT_DIR/info" "$GIT_OBJECT_DIRECTORY"
echo 'ref: refs/heads/main' >"$GIT_DIR/HEAD"
printf '[core]\nlooseCompression=1\n' >"$GIT_DIR/config"
echo '* -text -ident !filter !eol !diff !working-tree-encoding' >"$GIT_DIR/info/attributes"

# git leaves out a folder that holds a repository, unless the index has a path inside it.
open_nested_repositories() {
    local path opened=1 blob
    while [[ $opened ]]; do
        opened=
        git ls-files -z --others --exclude-standard >"$GIT_DIR/others"
        while IFS= read -r -d '' path; do
            [[ $path == */ ]] || continue
            blob=${blob:-$(git hash-object -w --stdin </dev/null)}
            git update-index --add --replace --cacheinfo 100644 "$blob" "$path.lemans-placeholder" && opened=1
        done <"$GIT_DIR/others"
    done
}

# Files of the earlier tree $1 stay tracked, whatever .gitignore has come to say.
stage() {
    [[ -z $1 ]] || git read-tree "$1"
    open_nested_repositories
    # Status 1 means that some file was unreadable; the others are added.
    git add --all --ignore-errors 2>/dev/null || (($? == 1))
}

record_tree() {
    stage "$1"
    tree=$(git write-tree)
    echo "tree $tree"
}

write_patch() {
    git diff --binary --no-ext-diff --no-textconv "$1" "$2" >"$3"
}

# Nothing is added on the way, so nothing that a grading left enters the object store.
reset_to() {
    git read-tree "$1"
    git update-index -q --refresh >/dev/null || true
    git read-tree --reset -u "$1"
    git ls-files -z --others --exclude-standard | xargs -0 rm -rf --
}
