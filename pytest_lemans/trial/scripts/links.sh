# Removes the workdir's links into the tests, by which an answer would be compared with itself.
# Run in the workdir while the tests' folder is empty: only a link to nothing, or to that folder, can then be one.
remove_links_into() {
    local link target
    find . -type l -print0 2>/dev/null | while IFS= read -r -d '' link; do
        [[ ! -e $link || $link -ef $1 ]] || continue
        target=$(readlink -m "$link" 2>/dev/null || readlink "$link")
        [[ $target/ == "$1"/* ]] || continue
        rm -f "$link" 2>/dev/null || { chmod u+w "${link%/*}" && rm -f "$link"; } || exit
    done
}
