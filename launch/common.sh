# Sourced by the scripts beside it. Sets `python`, and `variables` to the lines of $ENV_FILE.

fail() {
  printf '%s\n' "$1" >&2
  exit 2
}

python=$(command -v "${PYTHON:-python}") || fail "No ${PYTHON:-python} on the PATH: set PYTHON."
[[ $python == /* ]] || python=$PWD/$python

variables=()
if [[ -n ${ENV_FILE:-} ]]; then
  [[ -r $ENV_FILE ]] || fail "ENV_FILE: cannot read $ENV_FILE"
  number=0
  while read -r line || [[ -n $line ]]; do
    number=$((number + 1))
    line=${line#$'\xef\xbb\xbf'}
    line=${line%$'\r'}
    line=${line#export }
    [[ -z $line || $line == \#* ]] && continue
    [[ $line =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || fail "$ENV_FILE:$number: expected NAME=value"
    if [[ $line =~ ^[^=]*=(\"[^\"]*\"|\'[^\']*\')[[:space:]]+# || $line =~ ^[^=]*=(\".*\"|\'.*\')$ ]]; then
      line=${line%%=*}=${BASH_REMATCH[1]:1:-1}
    else
      read -r line <<<"${line%%[[:space:]]#*}" # without the comment and the spaces before it
    fi
    variables+=("$line")
  done <"$ENV_FILE"
fi
