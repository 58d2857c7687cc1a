"""The forms in which a model or a data set can be named."""

import re

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
URI = re.compile(r"[A-Za-z][A-Za-z0-9]+:/")
