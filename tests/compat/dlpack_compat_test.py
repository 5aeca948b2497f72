"""The private names behind fast and safe DLPack. A failure here says which one moved."""

import gc
import weakref

import jax
import jax.numpy as jnp
import torch
from absl.testing import absltest
from torch.utils.dlpack import to_dlpack

from jtcoll._compat import dlpack


class DlpackCompatTest(absltest.TestCase):
    def test_jaxlib_imports_a_capsule(self):
        self.assertIsNotNone(dlpack._capsule_to_array, "dlpack_managed_tensor_to_buffer moved")
        tensor = torch.ones(4)
        array = dlpack.array_view(tensor, jax.devices("cpu")[0])
        self.assertEqual(array.unsafe_buffer_pointer(), tensor.data_ptr())

    def test_jaxlib_exports_a_capsule(self):
        self.assertIsNotNone(dlpack._array_to_capsule, "buffer_to_dlpack_managed_tensor moved")
        array = jax.device_put(jnp.ones(4), jax.devices("cpu")[0])
        self.assertEqual(dlpack.tensor_view(array).data_ptr(), array.unsafe_buffer_pointer())

    def test_storages_can_swap_their_memory(self):
        if torch.__version__ < "2.13":
            self.skipTest("This Torch may lack UntypedStorage._swap_data_ptr_.")
        self.assertIsNotNone(dlpack._swap_memory, "UntypedStorage._swap_data_ptr_ moved")
        self.assertIsNotNone(
            dlpack._borrowing_storage, "_construct_storage_from_data_pointer moved"
        )
        tensor = torch.ones(4)
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        dlpack.hold_memory(tensor, storage)
        (owner,) = storage._jtcoll_memory
        self.assertEqual((owner.data_ptr(), owner.resizable()), (address, True))
        self.assertEqual((storage.data_ptr(), storage.resizable()), (address, False))

    def test_a_storage_keeps_its_attributes_while_a_capsule_holds_it(self):
        tensor, owner = torch.ones(4), torch.ones(1)
        tensor.untyped_storage().owner, alive = owner, weakref.ref(owner)
        capsule = to_dlpack(tensor.data)
        del tensor, owner
        gc.collect()
        self.assertIsNotNone(alive(), "Torch no longer preserves a storage's Python object")
        del capsule
        self.assertIsNone(alive())

    def test_a_capsule_shows_in_the_use_count(self):
        tensor = torch.ones(4)
        capsule = to_dlpack(tensor)
        self.assertEqual(tensor._use_count(), 2, "to_dlpack no longer holds the tensor itself")
        del capsule
        self.assertEqual(tensor._use_count(), 1)


if __name__ == "__main__":
    absltest.main()
