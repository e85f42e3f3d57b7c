//! The loader reads its settings once from the environment, so each test runs in a child process.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, OnceLock};
use std::{env, fs};

use strata_backends::{Backend, Selection};
use strata_core::Device;

use crate::support::{fixture, stderr};

const CHILD: &str = "STRATA_TEST_CHILD";

/// A way to start programs with some libraries and settings.
#[derive(Clone)]
pub struct Rig {
    /// conda-forge's `level-zero` and `intel-opencl-rt`.
    conda: PathBuf,
    /// Debian's packages of Intel's driver, compiler and headers, unpacked.
    debian: PathBuf,
    /// Debian's libraries need their own C library, and so its dynamic linker.
    is_on_debian: bool,
    variables: Vec<(&'static str, OsString)>,
}

impl Rig {
    /// `None`, with a notice, where the packages are absent and `STRATA_REQUIRE` allows that.
    pub fn find() -> Option<Self> {
        let [conda, debian] = ["STRATA_TEST_LEVEL_ZERO", "STRATA_TEST_INTEL"].map(env::var_os);
        let (Some(conda), Some(debian)) = (conda, debian) else {
            let reason = "STRATA_TEST_LEVEL_ZERO and STRATA_TEST_INTEL are not set, as by .ci/run";
            assert!(
                !env::var("STRATA_REQUIRE").is_ok_and(|x| x.contains("level-zero")),
                "{reason}"
            );
            let notice = format!("SKIPPED {}: {reason}\n", test_name());
            std::io::stderr().write_all(notice.as_bytes()).unwrap();
            return None;
        };
        let variables = vec![("STRATA_CACHE_DIR", scratch().into())];
        Some(Self { conda: conda.into(), debian: debian.into(), is_on_debian: false, variables })
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((variable, value.into()));
        self
    }

    pub fn with_test_driver(self) -> Self {
        static DRIVER: OnceLock<PathBuf> = OnceLock::new();
        let driver = DRIVER.get_or_init(|| self.build_driver());
        let runtimes = self.conda.join("etc/OpenCL/vendors");
        self.with("ZE_ENABLE_ALT_DRIVERS", driver).with("OCL_ICD_VENDORS", runtimes)
    }

    /// Puts Intel's driver and compiler within reach.
    pub fn on_debian(self) -> Self {
        Self { is_on_debian: true, ..self }
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let own = self.conda.join("lib");
        let debian = self.debian.join("usr/lib/x86_64-linux-gnu");
        let mut command = Command::new(program.as_ref());
        command.env("LD_LIBRARY_PATH", &own);
        if self.is_on_debian {
            command = Command::new(debian.join("ld-linux-x86-64.so.2"));
            command.arg("--library-path").arg(env::join_paths([debian, own]).unwrap());
            command.arg(program.as_ref());
        }
        command.envs(self.variables.iter().cloned());
        command
    }

    /// The binary with `--backend level-zero`, in the fixtures' folder.
    pub fn cli(&self, line: &str) -> Output {
        let mut command = self.command(env!("CARGO_BIN_EXE_strata-graph"));
        command.args(line.split_whitespace()).args(["--backend", "level-zero"]);
        command.current_dir(fixture("")).output().unwrap()
    }

    pub fn ocloc(&self) -> Command {
        let mut programs = fs::read_dir(self.debian.join("usr/bin")).unwrap().map(Result::unwrap);
        let ocloc = programs.find(|x| x.file_name().to_string_lossy().starts_with("ocloc"));
        self.clone().on_debian().command(ocloc.unwrap().path())
    }

    /// Runs the current test again in a child process, which runs `body`. True in the parent.
    pub fn in_child(&self, body: impl FnOnce()) -> bool {
        if env::var_os(CHILD).is_some() {
            body();
            return false;
        }
        let mut child = self.command(env::current_exe().unwrap());
        let output = child.args([&test_name(), "--exact", "--nocapture"]).env(CHILD, "1").output();
        let output = output.unwrap();
        let printed = format!("{}{}", String::from_utf8_lossy(&output.stdout), stderr(&output));
        assert!(
            output.status.success() && printed.contains("1 passed"),
            "{}: {printed}",
            output.status
        );
        print!("{printed}");
        true
    }

    fn build_driver(&self) -> PathBuf {
        let library = scratch().join("libze_stand_in.so");
        if env::var_os(CHILD).is_some() {
            return library;
        }
        let folder = tempfile::tempdir().unwrap();
        let headers = self.debian.join("usr/include/level_zero");
        std::os::unix::fs::symlink(&headers, folder.path().join("level_zero")).unwrap();
        // The loader asks for dozens of tables, and this makes all that we do not define empty.
        let declared = ["ze", "zet", "zes", "zer"].map(|api| headers.join(format!("{api}_ddi.h")));
        let declared = declared.map(|header| fs::read_to_string(header).unwrap()).concat();
        let tables = declared.lines().filter(|line| line.ends_with("ProcAddrTable("));
        let tables = tables.map(|line| line.trim_end_matches('('));
        let script = tables.map(|name| format!("EXTERN({name}); PROVIDE({name} = empty_table);\n"));
        fs::write(folder.path().join("tables.ld"), String::from_iter(script)).unwrap();

        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++20", "-shared", "-fPIC", "-I."]);
        compiler.arg(fixture("../product/level_zero/driver.cpp")).arg("tables.ld");
        compiler.arg("-idirafter").arg(self.conda.join("include"));
        compiler.arg(self.conda.join("lib/libOpenCL.so.1")).arg("-o").arg(&library);
        let output = compiler.current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        library
    }
}

/// The tests share compiled kernels through it, with each other and with later runs.
fn scratch() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("level-zero");
    fs::create_dir_all(&folder).unwrap();
    folder
}

fn test_name() -> String {
    std::thread::current().name().unwrap().into()
}

pub fn open(device: usize) -> Arc<dyn Device> {
    let mut selection = Selection::from(Backend::LevelZero);
    selection.device = device;
    strata_backends::open(selection).unwrap()
}
