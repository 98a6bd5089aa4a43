raise RuntimeError("skip-init keeps this from running")
