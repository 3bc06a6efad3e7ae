"""One model, from its config entry (`plan.py`) to its engine (`model.py`). `registry/` has the set of all models."""
