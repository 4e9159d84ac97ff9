"""Train transformer models from a notebook. Each name loads its module on first use, so importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .answers import answer_loss as answer_loss
    from .callbacks import Callback as Callback
    from .checkpoint import save_checkpoint as save_checkpoint, load_checkpoint as load_checkpoint
    from .classification import classify as classify
    from .config import Config as Config
    from .dashboard import Dashboard as Dashboard
    from .data import read_data as read_data
    from .estimates import estimate as estimate
    from .finetuning import finetune as finetune, preview as preview
    from .folder import RunError as RunError
    from .hardware import detect_hardware as detect_hardware
    from .hf_trainer import TrainerCallback as TrainerCallback
    from .hops import train_looped as train_looped
    from .live import LivePlot as LivePlot
    from .looped import LoopedTransformer as LoopedTransformer, RandomLoops as RandomLoops
    from .optim import make_optimizer as make_optimizer, list_optimizers as list_optimizers, register_optimizer as register_optimizer
    from .pickers import HardwarePicker as HardwarePicker, OptimizerPicker as OptimizerPicker
    from .plot import compare as compare
    from .pretraining import pretrain as pretrain
    from .randomness import RandomState as RandomState
    from .recorder import Recorder as Recorder
    from .run import Run as Run, open_run as open_run, list_runs as list_runs
    from .schedule import make_schedule as make_schedule
    from .self_training import self_train as self_train
    from .training import fit as fit
    from .tuning import find_lr as find_lr, compare_optimizers as compare_optimizers

_MODULES = {
    "answer_loss": "answers",
    "Callback": "callbacks",
    "save_checkpoint": "checkpoint",
    "load_checkpoint": "checkpoint",
    "classify": "classification",
    "Config": "config",
    "Dashboard": "dashboard",
    "read_data": "data",
    "estimate": "estimates",
    "finetune": "finetuning",
    "preview": "finetuning",
    "RunError": "folder",
    "detect_hardware": "hardware",
    "TrainerCallback": "hf_trainer",
    "train_looped": "hops",
    "LivePlot": "live",
    "LoopedTransformer": "looped",
    "RandomLoops": "looped",
    "make_optimizer": "optim",
    "list_optimizers": "optim",
    "register_optimizer": "optim",
    "HardwarePicker": "pickers",
    "OptimizerPicker": "pickers",
    "compare": "plot",
    "pretrain": "pretraining",
    "RandomState": "randomness",
    "Recorder": "recorder",
    "Run": "run",
    "open_run": "run",
    "list_runs": "run",
    "make_schedule": "schedule",
    "self_train": "self_training",
    "fit": "training",
    "find_lr": "tuning",
    "compare_optimizers": "tuning",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
