"""What a program may pass to the Python API, and what is refused."""

import copy
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import ggl as library
from ggl import UserError

QUICK = {"editor": "restorer", "init": "none", "updates": 1, "validations": 1, "batch": 2}


class Wrapper:
    def __init__(self, parts):
        self.parts = parts

    def __call__(self, images):
        return self.parts["nets"][0].net(images)


class Slotted:
    __slots__ = ("net",)

    def __init__(self, net):
        self.net = net

    def predict(self, images):
        return self.net(images)


def hidden(form, model):
    wrapper = Wrapper({"nets": [SimpleNamespace(net=model)]})
    wrapper.parts["self"] = wrapper
    module = ModuleType("nets")
    module.net = model
    cached = cache(partial(lambda net: net, model))
    code = "def helper(x): return [nets.net(x) for _ in 'a'][0]\ndef scores(x): return helper(x)"
    project = ModuleType("project")
    project.nets = module
    code += "\ndef dotted(x): return project.nets.net(x)"
    exec(code, names := {"nets": module})
    exec(code, deeper := {"project": project})
    return {
        "object": wrapper,
        "method": Slotted(model).predict,
        "closure": lambda x: wrapper(x),
        "cache": lambda x: cached()(x),
        "helper": names["scores"],
        "dotted": deeper["dotted"],
    }[form]


@pytest.fixture
def data():
    return TensorDataset(torch.rand(12, 3, 16, 16), torch.arange(12) % 3)


@pytest.fixture
def model():
    return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(768, 3))


@pytest.mark.parametrize("form", ["object", "method", "closure", "cache", "helper", "dotted"])
def test_a_wrapped_module_is_evaluated_and_comes_back_unchanged(data, model, form):
    before = copy.deepcopy(model.state_dict())
    library.evaluate((), data, hidden(form, model), base=False)
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["class_names", "download", "skip_unreadable"])
def test_a_paths_settings_are_refused_with_a_dataset(data, model, name):
    Path("names.txt").write_text("a\nb\nc")
    setting = {name: "names.txt" if name == "class_names" else True}
    with pytest.raises(UserError, match=f"{name}= would have no effect"):
        library.evaluate((), data, model, base=False, **setting)
    with pytest.raises(UserError, match=f"{name}= would have no effect"):
        library.train_sft(data, model, **QUICK, **setting)


def test_classes_may_be_an_array_and_not_one_string(data, model, colours):
    names = np.array(["cat", "ant", "bee"])
    run = library.train_sft(data, model, classes=names, **QUICK)
    assert library.load(run, classifier=model).classes == ["cat", "ant", "bee"]
    with pytest.raises(UserError, match="go with a Dataset"):
        library.evaluate((), colours, model, classes=names)
    for wrong in ("abc", set("abc"), {"a": 1, "b": 0, "c": 2}, 3, Path("names.txt"), names[None]):
        with pytest.raises(UserError, match="classes= must list"):
            library.evaluate((), data, model, classes=wrong, base=False)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_path_as_validation_is_refused(data, model, colours, kind):
    with pytest.raises(UserError, match="validation= takes a Dataset"):
        library.train_sft(data, model, validation=kind(colours / "test"), **QUICK)
