grep -qsx hello greeting.txt || exit 1
