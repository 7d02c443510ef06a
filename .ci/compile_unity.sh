#!/usr/bin/env bash
# A compiler launcher for CMake's unity builds. Where the files of a batch cannot share a translation unit, as when two
# use one private name, it compiles them one by one and joins the objects. So a clash costs time, but breaks nothing.
set -euo pipefail

source_file=${*: -1}
[[ $source_file == */Unity/* ]] || exec "$@"
"$@" 2>/dev/null && exit

# CMake ends the command with: -MF DEPENDENCIES -o OBJECT -c SOURCE
compile=("${@:1:$#-6}")
dependencies=${*: -5:1}
object=${*: -3:1}
echo "Compiling the files of $source_file one by one"
parts=()
: >"$dependencies"
while read -r file; do
  part=$object.${#parts[@]}.o
  "${compile[@]}" -MF "$part.d" -o "$part" -c "$file"
  cat "$part.d" >>"$dependencies"
  parts+=("$part")
done < <(sed -n 's/^#include "\(.*\)"$/\1/p' "$source_file")
ld -r -o "$object" "${parts[@]}"
