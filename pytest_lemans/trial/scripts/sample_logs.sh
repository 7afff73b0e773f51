# sample_logs FROM TO MAX_FILES MAX_FILE_BYTES MAX_BYTES NAME...
# Copies as much of a folder as fits the limits, the named files first.
sample_logs() {
    local from=$1 to=$2 files=$3 file_bytes=$4 bytes=$5 name size
    [[ -d $from && ! -L $from ]] && cd "$from" || { echo "$from is no longer a folder"; return 1; }
    for name in "${@:6}"; do
        [[ -e $name || -L $name ]] || continue
        [[ -f $name && ! -L $name ]] || { echo "$name is not a regular file"; return 1; }
        (($(wc -c <"$name") <= file_bytes)) || { echo "$name is larger than $file_bytes bytes"; return 1; }
        cp "$name" "$to/" || return
    done
    find . -maxdepth 16 -type f -size "-$((file_bytes + 1))c" -print0 2>/dev/null | while IFS= read -r -d '' name; do
        ((files-- > 0)) || break
        size=$(wc -c <"$name") && ((size <= bytes)) || continue
        bytes=$((bytes - size))
        [[ -d $to/${name%/*} ]] || mkdir -p "$to/${name%/*}"
        cp "$name" "$to/$name"
    done
    return 0
}
