name: Scheduled

on:
  schedule:
    - cron: "43 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  session:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: soak, python: "3.11" }
          # We use some private names of Paddle, importlib, pytest and Hypothesis, which any version may change.
          - { session: versions(lowest), python: "3.10" }
          - { session: versions(highest), python: "3.13" }
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/nox
        with:
          python: ${{ matrix.python }}
      - run: nox -s '${{ matrix.session }}'
