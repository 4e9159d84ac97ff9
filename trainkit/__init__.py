"""Train transformer models from a notebook. Each name loads its module on first use, so importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import aliases
from .registry import RECIPES, VIEWS

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .recipes.answers import answer_loss as answer_loss
    from .core.callbacks import Callback as Callback
    from .core.checkpoint import save_checkpoint as save_checkpoint, load_checkpoint as load_checkpoint
    from .recipes.classification import classify as classify
    from .core.settings import Config as Config
    from .views.dashboard import Dashboard as Dashboard
    from .data.reading import read_data as read_data
    from .experiments.estimates import estimate as estimate
    from .recipes.finetuning import finetune as finetune, preview as preview
    from .runs.folder import RunError as RunError
    from .core.hardware import detect_hardware as detect_hardware
    from .recipes.hf_trainer import TrainerCallback as TrainerCallback
    from .recipes.hops import train_looped as train_looped
    from .views.live import LivePlot as LivePlot
    from .recipes.looped import LoopedTransformer as LoopedTransformer, RandomLoops as RandomLoops
    from .optim.factory import make_optimizer as make_optimizer, list_optimizers as list_optimizers, register_optimizer as register_optimizer
    from .views.pickers import HardwarePicker as HardwarePicker, OptimizerPicker as OptimizerPicker
    from .views.plot import compare as compare
    from .recipes.pretraining import pretrain as pretrain
    from .core.randomness import RandomState as RandomState
    from .runs.recorder import Recorder as Recorder
    from .runs.run import Run as Run, open_run as open_run, list_runs as list_runs
    from .optim.schedule import make_schedule as make_schedule
    from .recipes.self_training import self_train as self_train
    from .recipes.fitting import fit as fit
    from .experiments.tuning import find_lr as find_lr, compare_optimizers as compare_optimizers

_MODULES = {
    "answer_loss": "recipes.answers",
    "Callback": "core.callbacks",
    "save_checkpoint": "core.checkpoint",
    "load_checkpoint": "core.checkpoint",
    "classify": "recipes.classification",
    "Config": "core.settings",
    "Dashboard": "views.dashboard",
    "read_data": "data.reading",
    "estimate": "experiments.estimates",
    "finetune": "recipes.finetuning",
    "preview": "recipes.finetuning",
    "RunError": "runs.folder",
    "detect_hardware": "core.hardware",
    "TrainerCallback": "recipes.hf_trainer",
    "train_looped": "recipes.hops",
    "LivePlot": "views.live",
    "LoopedTransformer": "recipes.looped",
    "RandomLoops": "recipes.looped",
    "make_optimizer": "optim.factory",
    "list_optimizers": "optim.factory",
    "register_optimizer": "optim.factory",
    "HardwarePicker": "views.pickers",
    "OptimizerPicker": "views.pickers",
    "compare": "views.plot",
    "pretrain": "recipes.pretraining",
    "RandomState": "core.randomness",
    "Recorder": "runs.recorder",
    "Run": "runs.run",
    "open_run": "runs.run",
    "list_runs": "runs.run",
    "make_schedule": "optim.schedule",
    "self_train": "recipes.self_training",
    "fit": "recipes.fitting",
    "find_lr": "experiments.tuning",
    "compare_optimizers": "experiments.tuning",
}
__all__ = sorted(_MODULES)
_PACKAGES = ("optim", "core", "runs", "data", "backends", "recipes", "experiments", "views")

RECIPES |= {
    "fit": "trainkit.recipes.supervised:Fit",
    "finetune": "trainkit.recipes.finetuning:Finetune",
    "pretrain": "trainkit.recipes.pretraining:Pretrain",
    "classify": "trainkit.recipes.classification:Classify",
    "self_train": "trainkit.recipes.self_training:SelfTrain",
    "looped": "trainkit.recipes.hops:Hops",
}
VIEWS |= {
    "progress": "trainkit.views.progress:Progress",
    "plot": "trainkit.views.plot:plot_run",
    "display": "trainkit.views.live:show",
    "confusion": "trainkit.views.figures:plot_confusion",
    "depth": "trainkit.views.figures:plot_depth",
    "lr_test": "trainkit.views.figures:plot_lr_test",
    "losses": "trainkit.views.figures:plot_losses",
}
aliases.install()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
    if name in _PACKAGES or name in aliases.MOVED:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'trainkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
