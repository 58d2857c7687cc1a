"""Where jobs run and endpoints live. Each back end has a package, and `base` has their protocols."""
