name: Set up nox
description: Python and nox. nox installs the rest.
inputs:
  python:
    description: The Python version
    default: "3.11"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - run: python -m pip install --quiet "nox[uv]"
      shell: bash
