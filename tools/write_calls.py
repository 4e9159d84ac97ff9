"""Print trainkit/_calls.pyi: the training calls with every setting, for type checkers. `make export` runs this."""

import inspect
import re

import trainkit


def stub(name: str) -> str:
    function = getattr(trainkit, name)
    signature = inspect.signature(function)
    lines = [str(each) for each in signature.parameters.values()]
    lines.insert(sum(each.kind is not each.KEYWORD_ONLY for each in signature.parameters.values()), "*")
    parameters = "".join(f"    {line},\n" for line in lines)
    result = inspect.formatannotation(signature.return_annotation)
    return f'def {name}(\n{parameters}) -> {result}:\n    """{function.__doc__}"""\n'


if __name__ == "__main__":
    calls = [name for name in trainkit.__all__ if "__signature__" in getattr(getattr(trainkit, name), "__dict__", {})]
    body = "\n".join(stub(name) for name in calls if inspect.isfunction(getattr(trainkit, name)))
    modules = sorted(set(re.findall(r"\b((?:collections|os|torch|trainkit)(?:\.\w+)*)\.\w+", body)))
    from_typing = [name for name in ("Any", "Literal", "Optional", "Union") if re.search(rf"\b{name}\b", body)]
    print("# Written by `make export` from the fields of Config. Do not edit.\n")
    print("".join(f"import {module}\n" for module in modules) + f"from typing import {', '.join(from_typing)}\n")
    print(body, end="")
