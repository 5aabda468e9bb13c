# Sourced from the repository's root: installs scripts/requirements$flavor.txt into $python_env.
python_env="${CARGO_TARGET_DIR:-$PWD/target}/python${flavor:-}"
requirements="scripts/requirements${flavor:-}.txt"
if ! cmp -s "$requirements" "$python_env/requirements.txt"; then
    python3 -m venv "$python_env"
    "$python_env/bin/pip" install --quiet --disable-pip-version-check -r "$requirements"
    cp "$requirements" "$python_env/requirements.txt"
fi
