//! A kernel with its grid and arguments, which are checked against its compiled signature.

use std::{cell::OnceCell, ffi::CStr, ptr, rc::Rc};

use cudarc::driver::sys;

use super::gpu::{Gpu, check};

/// Its code may still be compiling, until [`super::kernels::Kernels::load_wanted`].
#[derive(Clone)]
pub struct Kernel {
    pub name: &'static CStr,
    pub code: Rc<OnceCell<Code>>,
}

pub struct Code {
    pub function: sys::CUfunction,
    /// In bytes. Absent if the driver is too old to tell.
    pub parameter_sizes: Option<Vec<usize>>,
}

impl Kernel {
    pub fn over(self, grid: [usize; 3], threads: usize) -> Launch {
        Launch {
            kernel: self,
            grid,
            threads,
            shared_bytes: 0,
            words: Vec::with_capacity(48),
            sizes: Vec::with_capacity(8),
        }
    }
}

pub struct Launch {
    kernel: Kernel,
    grid: [usize; 3],
    threads: usize,
    shared_bytes: usize,
    /// The arguments, each starting on a new word.
    words: Vec<u64>,
    sizes: Vec<usize>,
}

impl Launch {
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Adds the next argument. A `usize` is a 64-bit one.
    pub fn with<T: bytemuck::NoUninit>(mut self, argument: T) -> Self {
        let start = self.words.len();
        self.sizes.push(size_of::<T>());
        self.words.resize(start + size_of::<T>().div_ceil(8), 0);
        bytemuck::cast_slice_mut(&mut self.words[start..])[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&argument));
        self
    }

    /// Adds an `int`, and panics if the value does not fit one.
    pub fn with_int(self, value: impl Into<usize>) -> Self {
        let value = value.into();
        let int =
            i32::try_from(value).unwrap_or_else(|_| panic!("{:?} cannot take {value} as an int", self.kernel.name));
        self.with(int)
    }

    fn code(&self) -> &Code {
        self.kernel.code.get().expect("a kernel is loaded before it starts")
    }

    /// Panics unless the arguments have the number and sizes that the kernel declares.
    fn check_signature(&self) {
        if let Some(declared) = &self.code().parameter_sizes {
            let name = self.kernel.name;
            assert!(*declared == self.sizes, "{name:?} takes arguments of {declared:?} bytes, not {:?}", self.sizes);
        }
    }

    /// # Safety
    /// Each argument must mean what the kernel's parameter does, and the addresses must hold all that it reads and
    /// writes over this grid.
    pub unsafe fn start(&self, gpu: &Gpu) {
        self.check_signature();
        if self.grid.contains(&0) {
            return;
        }
        // See `await_inputs` in cpp/cuda/common.cuh.
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let [x, y, z] = self.grid.map(|blocks| blocks as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: gpu.stream,
            attrs: &mut overlap,
            numAttrs: (gpu.capability >= 90).into(),
        };
        let mut next = self.words.as_ptr();
        let pointer = |size: &usize| {
            let argument = next;
            next = next.wrapping_add(size.div_ceil(8));
            argument.cast_mut().cast()
        };
        let mut arguments: Vec<_> = self.sizes.iter().map(pointer).collect();
        // SAFETY: the caller vouches for the arguments, which the driver only copies.
        let status =
            unsafe { sys::cuLaunchKernelEx(&config, self.code().function, arguments.as_mut_ptr(), ptr::null_mut()) };
        check(status.result(), "launching a kernel");
    }
}

#[cfg(test)]
mod tests {
    use tailrace_mlx::catch;

    use super::*;

    #[test]
    fn arguments_must_match_the_signature_in_number_and_size() {
        let code = Code { function: ptr::null_mut(), parameter_sizes: Some(vec![8, 4]) };
        let kernel = Kernel { name: c"copy", code: Rc::new(code.into()) };
        let launch = || kernel.clone().over([1; 3], 32).with(0u64);
        let refusal = |launch: Launch| catch(|| launch.check_signature()).unwrap_err().to_string();
        launch().with_int(7usize).check_signature();
        assert_eq!(refusal(launch()), r#""copy" takes arguments of [8, 4] bytes, not [8]"#);
        assert_eq!(refusal(launch().with(7usize)), r#""copy" takes arguments of [8, 4] bytes, not [8, 8]"#);
        assert!(catch(|| launch().with_int(1usize << 31)).is_err());
    }
}
