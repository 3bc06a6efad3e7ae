"""Keeps the promise that a strict or forced call is valid, in the same way on every engine. `policy` runs these steps.

1. The first try is the model's own. `holding` keeps each such call back until `judging` has passed it.
2. If a call is invalid, `feedback` shows the model what was wrong, as a client would, and the model tries again.
3. The last resort is a try under the schema's mask. `distortions` refuses it if it would only cut or pad a value.
"""
