"""Which formats can be in one call, in which roles, and with which keywords."""

from __future__ import annotations

from gemmsmith.core.call import Spec, formats_of
from gemmsmith.core.formats import Format, Role
from gemmsmith.expression.group_arrays import has_per_group
from gemmsmith.expression.reductions import reduces


def check_combination(spec: Spec) -> None:
    if any(has_per_group(x.expression) for x in spec.functions):
        raise TypeError(
            "`gs.per_group` is only for the epilogue of `gs.grouped_matmul`. There are no groups here."
        )
    if any(x and reduces(x.expression) for x in spec.transforms):
        raise TypeError("a transform sees one element at a time. Only an epilogue can use a reduction.")
    if spec.tile_epilogue and reduces(spec.epilogue.expression):
        raise TypeError("an epilogue with a reduction takes no tile_epilogue. Use one or the other.")
    roles: list[tuple[Role, object]] = [("a", spec.a), *(("b", x) for x in spec.bs)]
    roles += [("out", x) for x in spec.outs]
    if spec.options.reads_operands:  # without a product, the elementwise kernel decodes any matrix
        roles += [("array", x) for function in spec.functions for x in function.arrays]
    with_own_kernels: list[tuple[Role, Format]] = []
    for role, x in roles:
        for form in formats_of(x):
            form.check_role(role)
            if form.family:
                _check_keywords(spec, form, role)
                with_own_kernels.append((role, form))
    if with_own_kernels and [role for role, _ in with_own_kernels] not in (["a"], ["b"] * len(spec.bs)):
        raise TypeError(
            f"a {with_own_kernels[0][1].name} can be a, or else each of the right operands, but can't be "
            "multiplied by another or share a tuple with other kinds. Use `to_dense()`."
        )


def _check_keywords(spec: Spec, form: Format, role: Role) -> None:
    given = {
        f"transform_{role}": not form.takes_transform and spec.transforms[role == "b"],
        "operator": spec.operator,
        "precision": spec.options.precision,
        "acc_dtype": spec.options.acc_dtype is not None,
        "tile_epilogue": spec.tile_epilogue,
    }
    if name := next((name for name, x in given.items() if x), None):
        raise TypeError(f"a product with a {form.name} takes no {name}=")
