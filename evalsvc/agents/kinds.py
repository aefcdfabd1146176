"""Finds the policy that plays a model: `POLICY`, in the module that is named for its kind."""

import pkgutil
from importlib import import_module

from evalsvc import agents
from evalsvc.agents.policy import Policy
from evalsvc.agents.recurrent import RecurrentPolicy
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Signature
from evalsvc.system.errors import BadInput


def make_policy(signature: Signature, protocol: Protocol) -> Policy:
    # A file states its kind, so only this package's own modules can be named.
    known = signature.kind in {module.name for module in pkgutil.iter_modules(agents.__path__)}
    kind = known and getattr(import_module(f"{agents.__name__}.{signature.kind}"), "POLICY", None)
    if not kind:
        raise BadInput(f"This evalsvc cannot play a {signature.kind!r:.40} agent. Upgrade it.")
    policy: Policy = kind(signature, protocol)
    return RecurrentPolicy(policy) if "memory" in signature.inputs else policy
