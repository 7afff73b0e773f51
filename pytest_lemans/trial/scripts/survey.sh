# Runs in the grader's sandbox, before any change of the agent's is there.
shopt -s dotglob nullglob
export LC_ALL=C

say_folders() {
    local word=$1 folder folders
    IFS=: read -ra folders <<<"$2"
    for folder in "${folders[@]}"; do
        if cd -P -- "$folder" 2>/dev/null; then echo "$word $PWD"; else echo "$word $folder"; fi
    done
}

say_contents() {
    local word=$1 folder names
    shift
    for folder; do
        cd -P -- "$folder" 2>/dev/null || continue
        names=(*)
        local IFS=/
        echo "$word $PWD//${names[*]}"
    done
}

# What is at each of these paths, by its number: a folder, a Python package, a program, or another file.
say_kinds() {
    local path number=0 folder=- is_real
    for path; do
        if [[ ${path%/*} != "$folder" ]]; then
            folder=${path%/*} is_real=
            cd -P -- "$folder/" 2>/dev/null && [[ ${PWD%/} == "$folder" ]] && is_real=1
        fi
        if [[ ! $is_real ]]; then :
        elif [[ -d $path && ! -L $path ]]; then
            if [[ -e $path/__init__.py ]]; then echo "package $number"; else echo "folder $number"; fi
        elif [[ -f $path && -x $path ]]; then echo "program $number"
        elif [[ -e $path || -L $path ]]; then echo "file $number"
        fi
        ((++number))
    done
}

# Which of these paths, by their numbers, name a module that Perl has in another of its folders.
say_shadows() {
    local path number=-1 folder other folders
    [[ "$* " == *.p[ml]\ * ]] && mapfile -t folders < <(perl -le 'print for @INC' 2>/dev/null) || return 0
    for path; do
        ((++number))
        [[ $path == *.p[ml] ]] || continue
        for folder in "${folders[@]}"; do
            [[ $path == "$folder"/* ]] || continue
            for other in "${folders[@]}"; do [[ ! -f $other/${path#"$folder"/} ]] || echo "shadows $number"; done
        done
    done
}

describe() {
    local folders folder prefixes=(/usr /usr/local)
    say_folders path "$PATH"
    say_folders loaded "$LD_LIBRARY_PATH:$PYTHONPATH:$RUBYLIB:$NODE_PATH:$PERL5LIB"
    printf 'startup %s\n' "$BASH_ENV" "$ENV"
    IFS=: read -ra folders <<<"$PATH"
    say_contents programs "${folders[@]}"
    for folder in "${folders[@]}"; do [[ $folder != */bin ]] || prefixes+=("${folder%/bin}"); done
    for folder in "${prefixes[@]}"; do
        say_contents libraries "$folder"/lib{,64,/*-linux-*}
        say_contents modules "$folder"/lib{,64}/python[0-9]*{,/lib-dynload,/site-packages,/dist-packages}
        say_contents ruby "$folder"/lib{,64,/*-linux-*}/ruby/{,vendor_ruby/,site_ruby/}[0-9]*
        say_contents gems "$folder"/{lib{,64}/ruby/gems,share/rubygems-integration}/*/specifications{,/default}
    done
    say_contents modules /{root,home/*}/.local/lib/python*/site-packages
    say_contents gems {/var/lib/gems/*,/usr/share/gems,"$GEM_HOME"}/specifications
    say_kinds "$@"
    say_shadows "$@"
}

# survey FILE PATH... An answer that is too long for a command's output goes to the file.
survey() {
    local file=$1 answer
    shift
    answer=$(describe "$@")
    if ((${#answer} > 150000)); then
        mkdir -p "${file%/*}" && printf '%s\n' "$answer" >"$file" || exit
        answer=
    fi
    printf 'lemans-answer\n%s\n' "$answer"
}

# finish HAS_LIBRARIES LINK... Runs once the changes are there. It removes each link into a folder of $reserved.
finish() {
    local has_libraries=$1 link target folder number=-1
    shift
    echo lemans-answer
    for link; do
        ((++number))
        # Those folders are still empty, so only a link to nothing or to a folder can lead there.
        [[ -L $link && (! -e $link || -d $link) ]] || continue
        target=$(readlink -m -- "$link" 2>/dev/null || readlink -- "$link")
        for folder in "${reserved[@]}" /proc; do
            [[ $target/ == "$folder"/* || $folder == "${target%/}"/* ]] || continue
            rm -f -- "$link" 2>/dev/null || { chmod u+w -- "${link%/*}" && rm -f -- "$link"; } || exit
            echo "removed $number"
            break
        done
    done
    ((!has_libraries)) || /sbin/ldconfig -X >/dev/null 2>&1
    return 0
}
