//! Compiles and loads kernels as they are needed.

use std::{cell::RefCell, collections::HashMap, ffi::CStr, thread::JoinHandle};

use cudarc::driver::{
    result,
    sys::{self, CUfunction_attribute::*},
};
use tailrace_mlx::{Dtype, raise};

use super::{
    compiler,
    gpu::{Gpu, check},
    launch::Kernel,
};

/// The first driver that can describe a kernel's parameters.
const CUDA_12_4: i32 = 12040;

/// A source file, and the constants that it is compiled with.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Module {
    pub file: &'static str,
    constants: Vec<(&'static str, usize)>,
}

impl Module {
    pub fn new(file: &'static str) -> Self {
        Self { file, constants: Vec::new() }
    }

    pub fn with(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value));
        self
    }

    /// NVRTC's options, for an architecture such as `86` or `90a`.
    pub fn options(&self, architecture: &str, dtype: Dtype) -> Vec<String> {
        let dtype = ("DTYPE", [Dtype::F32, Dtype::F16].iter().take_while(|&&it| it != dtype).count());
        let mut options = vec![format!("-arch=sm_{architecture}"), "-std=c++17".into(), "-default-device".into()];
        options.extend(self.constants.iter().chain([&dtype]).map(|(name, value)| format!("-D{name}={value}")));
        options
    }
}

enum Stage {
    Compiling(JoinHandle<Result<Vec<u8>, String>>),
    Loaded { module: sys::CUmodule, kernels: Vec<Kernel> },
}

pub struct Kernels {
    gpu: Gpu,
    dtype: Dtype,
    modules: RefCell<HashMap<Module, Stage>>,
}

impl Kernels {
    pub fn new(gpu: Gpu, dtype: Dtype) -> Self {
        Self { gpu, dtype, modules: RefCell::default() }
    }

    /// Starts compiling on another thread, unless that has been done.
    pub fn prepare(&self, module: &Module) {
        if self.modules.borrow().contains_key(module) {
            return;
        }
        let suffix = if self.gpu.is_hopper() { "a" } else { "" };
        let options = module.options(&format!("{}{suffix}", self.gpu.capability), self.dtype);
        let file = module.file;
        let compiling = std::thread::spawn(move || compiler::cubin(file, &options));
        self.modules.borrow_mut().insert(module.clone(), Stage::Compiling(compiling));
    }

    /// Waits for the module if it is still being compiled.
    pub fn get(&self, module: &Module, name: &'static CStr) -> Kernel {
        if !matches!(self.modules.borrow().get(module), Some(Stage::Loaded { .. })) {
            self.load(module);
        }
        let mut modules = self.modules.borrow_mut();
        let Some(Stage::Loaded { module, kernels }) = modules.get_mut(module) else {
            unreachable!("it was just loaded")
        };
        kernels.iter().find(|kernel| kernel.name == name).cloned().unwrap_or_else(|| {
            let kernel = self.find(*module, name);
            kernels.push(kernel.clone());
            kernel
        })
    }

    fn load(&self, key: &Module) {
        self.prepare(key);
        let Some(Stage::Compiling(compiling)) = self.modules.borrow_mut().remove(key) else { return };
        let cubin = compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let cubin = cubin.unwrap_or_else(|error| raise(error));
        // SAFETY: the image is NVRTC's output, whole.
        let module = check(unsafe { result::module::load_data(cubin.as_ptr().cast()) }, "loading kernels");
        self.modules.borrow_mut().insert(key.clone(), Stage::Loaded { module, kernels: Vec::new() });
    }

    fn find(&self, module: sys::CUmodule, name: &'static CStr) -> Kernel {
        // SAFETY: the module is loaded, and the results go to locals.
        unsafe {
            let function = check(result::module::get_function(module, name.into()), "finding a kernel");
            let fixed = result::function::get_function_attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
            let rest = self.gpu.shared_bytes as i32 - check(fixed, "describing a kernel");
            let allowed = result::function::set_function_attribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                rest,
            );
            check(allowed, "allowing shared memory");
            // The driver gives no count, but refuses the first index past the end.
            let parameter_size = |index| {
                let mut offset = 0;
                let mut size = 0;
                sys::cuFuncGetParamInfo(function, index, &mut offset, &mut size).result().ok().map(|()| size)
            };
            let parameter_sizes =
                (self.gpu.driver_version >= CUDA_12_4).then(|| (0..).map_while(parameter_size).collect());
            Kernel { name, function, parameter_sizes }
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        for (_, stage) in self.modules.get_mut().drain() {
            match stage {
                // NVRTC must not still be running when the process exits.
                Stage::Compiling(compiling) => drop(compiling.join()),
                // SAFETY: the back end has waited for its stream.
                Stage::Loaded { module, .. } => drop(unsafe { result::module::unload(module) }),
            }
        }
    }
}
