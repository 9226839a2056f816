# Sourced by the scripts beside it. Sets `python`, and `variables` to the lines of $ENV_FILE.

fail() {
  printf '%s\n' "$1" >&2
  exit 2
}

# A file's lines, each ended by LF alone, without a byte-order mark or the zeros of UTF-16.
lines_of() {
  tr -d '\0' <"$1" | LC_ALL=C sed -E '1s/^(\xef\xbb\xbf|\xff\xfe|\xfe\xff)//; s/\r$//; s/\r/\n/g'
  echo
}

python=$(command -v "${PYTHON:-python}") || fail "No ${PYTHON:-python} on the PATH: set PYTHON."
[[ $python == /* ]] || python=$PWD/$python

variables=()
if [[ -n ${ENV_FILE:-} ]]; then
  [[ -r $ENV_FILE ]] || fail "ENV_FILE: cannot read $ENV_FILE"
  number=0
  while read -r line; do
    number=$((number + 1))
    line=${line#export }
    [[ -z $line || $line == \#* ]] && continue
    [[ $line =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || fail "$ENV_FILE:$number: expected NAME=value"
    if [[ $line =~ ^[^=]*=(\"[^\"]*\"|\'[^\']*\')[[:space:]]+# || $line =~ ^[^=]*=(\".*\"|\'.*\')$ ]]; then
      line=${line%%=*}=${BASH_REMATCH[1]:1:-1}
    else
      read -r line <<<"${line%%[[:space:]]#*}" # without the comment and the spaces before it
    fi
    variables+=("$line")
  done < <(lines_of "$ENV_FILE")
fi
