"""Carries the replacement of FSDP2 from a Ray job's driver to its workers.

The workers of a cluster that is already up inherit nothing from the driver. But each runs its
job's setup hook, which fails aloud on a host that lacks this package.
"""

import copy
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hyper_parallel.integrations import notice
from hyper_parallel.integrations.patching import patch

RAY_MODULE, CLIENT_MODULE = "ray._private.worker", "ray.util.client_connect"
_HOOK = "worker_process_setup_hook"
_Call = Callable[..., Any]


def adapt_ray(replace_fsdp2: _Call, job_memory: _Call, module: ModuleType) -> None:
    """Make the workers of each job that this process begins call `replace_fsdp2(job_memory())`."""

    def connect(original: _Call, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode") == module.SCRIPT_MODE:
            config = kwargs["job_config"] = copy.copy(kwargs["job_config"])
            _add_hook(config, functools.partial(replace_fsdp2, job_memory()))
        return original(*args, **kwargs)

    def disconnect(original: _Call, *args: Any, **kwargs: Any) -> Any:
        is_driver = module.global_worker.mode == module.SCRIPT_MODE
        if is_driver and _store()._internal_kv_del(_key()):
            notice.note_sharding()
        return original(*args, **kwargs)

    # Unlike `ray.init`, `connect` sees the runtime environment after Ray has merged its sources.
    patch(module, "connect", connect, None)
    patch(module, "disconnect", disconnect, None)


def adapt_ray_client(replace_fsdp2: _Call, budget_variable: str, module: ModuleType) -> None:
    """The same under Ray Client, which uploads no hook, so a variable names it to the workers."""

    def connect(original: _Call, *args: Any, job_config: Any = None, **kwargs: Any) -> Any:
        config = copy.copy(job_config or sys.modules["ray.job_config"].JobConfig())
        variables = dict(config.runtime_env.get("env_vars") or {})
        if _hook_variable() in variables:
            raise ValueError(
                f"Under Ray Client, hyper_parallel needs {_hook_variable()} to switch the workers. "
                "Leave it out, or use `ray job submit -- hyper-parallel run train.py`."
            )
        variables[_hook_variable()] = f"{replace_fsdp2.__module__}.{replace_fsdp2.__name__}"
        if budget_variable in os.environ:
            variables[budget_variable] = os.environ[budget_variable]
        config.set_runtime_env({**config.runtime_env, "env_vars": variables})
        notice.note_sharding()  # the workers cannot tell us, so do not claim that they did nothing
        return original(*args, job_config=config, **kwargs)

    patch(module, "connect", connect, None)


def _add_hook(job_config: Any, switch: _Call) -> None:
    """A job has only one hook, so ours takes the place of the user's, and calls it."""
    environment = dict(job_config.runtime_env)
    theirs = environment.get(_HOOK)

    def replace_fsdp2_in_worker() -> None:
        switch()
        notice.messengers.append(lambda: _store()._internal_kv_put(_key(), "yes"))
        if theirs is not None:
            (pkgutil.resolve_name(theirs) if isinstance(theirs, str) else theirs)()

    # A submitted job comes with its hook in a variable too, which Ray would take for a conflict.
    variables = environment["env_vars"] = dict(environment.get("env_vars") or {})
    variables.pop(_hook_variable(), None)
    job_config.set_runtime_env(environment | {_HOOK: replace_fsdp2_in_worker})


def _hook_variable() -> str:
    return sys.modules["ray._private.ray_constants"].WORKER_PROCESS_SETUP_HOOK_ENV_VAR


def _store() -> Any:
    return sys.modules["ray.experimental.internal_kv"]


def _key() -> str:
    """What a worker that has sharded something leaves for the driver in the cluster's store."""
    return f"hyper_parallel sharded in {sys.modules[RAY_MODULE].global_worker.current_job_id}"
