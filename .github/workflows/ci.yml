name: CI

on:
  pull_request:
  merge_group:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # For actionlint. The runner's image has no conda.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          BASE_REVISION: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}

  pythons:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/nox
        with:
          python: ${{ matrix.python }}
      - run: nox -s tests

  # The one job to require in branch protection. GitHub counts a skipped job as passed, so this one always runs.
  required:
    needs: [checks, pythons]
    if: always()
    runs-on: ubuntu-latest
    steps:
      - run: echo "$NEEDS" | jq --exit-status 'all(.result == "success")'
        env:
          NEEDS: ${{ toJSON(needs) }}
