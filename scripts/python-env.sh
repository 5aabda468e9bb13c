# Sourced from the repository's root: installs scripts/requirements.txt into $python_env.
python_env="${CARGO_TARGET_DIR:-$PWD/target}/python"
if ! cmp -s scripts/requirements.txt "$python_env/requirements.txt"; then
    python3 -m venv "$python_env"
    "$python_env/bin/pip" install --quiet --disable-pip-version-check -r scripts/requirements.txt
    cp scripts/requirements.txt "$python_env/"
fi
