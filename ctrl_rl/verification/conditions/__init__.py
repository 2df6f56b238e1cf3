"""The conditions of a proof, behind one protocol.

To add one, implement `base.Condition` in a new module, and list it in `registry.list_conditions`.
"""
