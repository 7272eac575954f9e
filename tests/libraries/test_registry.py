from types import ModuleType

import pytest

from nbaccel._libraries import registry


def test_a_version_that_cannot_be_patched_gives_a_warning_and_still_imports():
    with pytest.warns(UserWarning, match=r"this version of transformers .*CallbackHandler"):
        registry.patch(ModuleType("transformers.trainer_callback"))
