//! Compiles and loads kernels as they are needed.

use std::{cell::RefCell, collections::HashMap, ffi::CStr, rc::Rc, thread::JoinHandle};

use cudarc::driver::{
    result,
    sys::{self, CUfunction_attribute::*},
};
use tailrace_mlx::{Dtype, raise};

use super::{
    compiler,
    gpu::{Gpu, check},
    launch::{Code, Kernel},
};

/// The first driver that can describe a kernel's parameters.
const CUDA_12_4: i32 = 12040;

/// A multiprocessor divides its memory between shared memory and L1 only when it is idle, and a decode step's kernels
/// overlap without a break. So on Hopper these all ask for the share that attention needs, 164 KiB. With more, L1 would
/// have too little room for the weights that are on their way.
const OVERLAPPING_FILES: &[&str] = &[
    "attention_merge.cu",
    "attention_rope.cu",
    "finish.cu",
    "fused_linear.cu",
    "lora_expand.cu",
    "lora_shrink.cu",
    "norm.cu",
    "routing.cu",
];
pub const OVERLAPPING_SHARED_BYTES: usize = 164 << 10;
const SHARED_PERCENT: i32 = 71;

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
    Loaded(sys::CUmodule),
}

pub struct Kernels {
    gpu: Gpu,
    dtype: Dtype,
    modules: RefCell<HashMap<Module, Stage>>,
    loaded: RefCell<HashMap<Module, Vec<Kernel>>>,
    /// Handed out, but with no code yet.
    wanted: RefCell<Vec<(Module, Kernel)>>,
}

impl Kernels {
    pub fn new(gpu: Gpu, dtype: Dtype) -> Self {
        Self { gpu, dtype, modules: RefCell::default(), loaded: RefCell::default(), wanted: RefCell::default() }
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

    /// Does not wait for the compiler, so all the kernels of a step that is being recorded compile at once.
    pub fn get(&self, module: &Module, name: &'static CStr) -> Kernel {
        let loaded = self.loaded.borrow();
        if let Some(kernel) = loaded.get(module).and_then(|kernels| kernels.iter().find(|it| it.name == name)) {
            return kernel.clone();
        }
        let mut wanted = self.wanted.borrow_mut();
        if let Some((_, kernel)) = wanted.iter().find(|(of, kernel)| kernel.name == name && of == module) {
            return kernel.clone();
        }
        self.prepare(module);
        let kernel = Kernel { name, code: Rc::default() };
        wanted.push((module.clone(), kernel.clone()));
        kernel
    }

    /// Waits until every kernel that has been handed out can start.
    pub fn load_wanted(&self) {
        for (module, kernel) in self.wanted.take() {
            kernel.code.get_or_init(|| self.find(self.load(&module), module.file, kernel.name));
            self.loaded.borrow_mut().entry(module).or_default().push(kernel);
        }
    }

    fn load(&self, key: &Module) -> sys::CUmodule {
        let stage = self.modules.borrow_mut().remove(key).expect("a wanted module has been prepared");
        let module = match stage {
            Stage::Loaded(module) => module,
            Stage::Compiling(compiling) => {
                let cubin = compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                let cubin = cubin.unwrap_or_else(|error| raise(error));
                // SAFETY: the image is NVRTC's output, whole.
                check(unsafe { result::module::load_data(cubin.as_ptr().cast()) }, "loading kernels")
            }
        };
        self.modules.borrow_mut().insert(key.clone(), Stage::Loaded(module));
        module
    }

    fn find(&self, module: sys::CUmodule, file: &str, name: &'static CStr) -> Code {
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
            if self.gpu.is_hopper() && OVERLAPPING_FILES.contains(&file) {
                let share = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                check(result::function::set_function_attribute(function, share, SHARED_PERCENT), "sharing memory");
            }
            // The driver gives no count, but refuses the first index past the end.
            let parameter_size = |index| {
                let mut offset = 0;
                let mut size = 0;
                sys::cuFuncGetParamInfo(function, index, &mut offset, &mut size).result().ok().map(|()| size)
            };
            let parameter_sizes =
                (self.gpu.driver_version >= CUDA_12_4).then(|| (0..).map_while(parameter_size).collect());
            Code { function, parameter_sizes }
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
                Stage::Loaded(module) => drop(unsafe { result::module::unload(module) }),
            }
        }
    }
}
