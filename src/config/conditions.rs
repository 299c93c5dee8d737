//! The conditions of a section of `ucx.conf`, and this host as UCX names it.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    sync::LazyLock,
};

use glob::{Pattern, PatternError};

const UNKNOWN: &str = "unknown";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    CpuVendor,
    CpuModel,
    ProductName,
}

impl Condition {
    pub(super) const ALL: [Self; 3] = [Self::CpuVendor, Self::CpuModel, Self::ProductName];

    pub(super) fn name(self) -> &'static str {
        ["CPU vendor", "CPU model", "Product name"][self as usize]
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        let name = name.split_whitespace().collect::<Vec<_>>().join(" ");
        Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(&name))
    }

    /// A pattern is a shell's, in any letter case.
    pub(super) fn matches(pattern: &str, value: &str) -> Result<bool, PatternError> {
        // The crate spells a negation `[!`, and has a meaning of its own for `**`.
        let mut pattern = pattern.trim_matches(['"', '\'']).to_lowercase().replace("[^", "[!");
        while pattern.contains("**") {
            pattern = pattern.replace("**", "*");
        }
        Ok(Pattern::new(&pattern)?.matches(&value.to_lowercase()))
    }

    pub(super) fn of_this_host(self) -> String {
        static CPU: LazyLock<(&str, &str)> = LazyLock::new(|| {
            let lines = File::open("/proc/cpuinfo").into_iter().map(BufReader::new);
            // The first processor's part is enough, and the whole is slow on a large node.
            let first = lines.flat_map(BufRead::lines).map_while(Result::ok);
            cpu_names(&first.take_while(|line| !line.is_empty()).collect::<Vec<_>>())
        });
        match self {
            Self::CpuVendor => CPU.0.to_owned(),
            Self::CpuModel => CPU.1.to_owned(),
            Self::ProductName => fs::read_to_string("/sys/devices/virtual/dmi/id/product_name")
                .map_or(UNKNOWN.to_owned(), |name| name.trim().to_owned()),
        }
    }
}

/// The vendor and the model that `ucx_info -s` prints, for these lines of `/proc/cpuinfo`.
pub(super) fn cpu_names(lines: &[String]) -> (&'static str, &'static str) {
    let field = |name: &str| {
        let mut fields = lines.iter().filter_map(|line| line.split_once(':'));
        fields.find(|(it, _)| it.trim() == name).map_or("", |(_, value)| value.trim())
    };
    let [family, model] = ["cpu family", "model"].map(|it| field(it).parse().unwrap_or(u32::MAX));
    let vendor = match field("vendor_id") {
        "GenuineIntel" => "Intel",
        "AuthenticAMD" => "AMD",
        "CentaurHauls" | "Shanghai" => "Zhaoxin",
        _ => return other_than_x86(field("CPU implementer"), field("CPU part")),
    };
    let model = match (vendor, family, model) {
        ("Intel", 6, 0x1a | 0x1e | 0x1f | 0x2e) => "Nehalem",
        ("Intel", 6, 0x25 | 0x2c | 0x2f) => "Westmere",
        ("Intel", 6, 0x2a | 0x2d) => "SandyBridge",
        ("Intel", 6, 0x3a | 0x3e) => "IvyBridge",
        ("Intel", 6, 0x3c | 0x3f | 0x45 | 0x46) => "Haswell",
        ("Intel", 6, 0x3d | 0x47 | 0x4f | 0x56) => "Broadwell",
        ("Intel", 6, 0x4e | 0x55 | 0x5e) => "Skylake",
        ("Intel", 6, 0x6a | 0x6c | 0x7d | 0x7e) => "Icelake",
        ("Intel", 6, 0xcf) => "Emerald Rapids",
        ("AMD", 0x17, ..=0x2f) => "Naples",
        ("AMD", 0x17, 0x31) => "Rome",
        ("AMD", 0x19, ..=0x0f) => "Milan",
        ("AMD", 0x19, 0x10..=0x1f) => "Genoa",
        ("AMD", 0x1a, ..=0x1f) => "Turin",
        ("Zhaoxin", 6, 0x0f) => "Zhangjiang",
        ("Zhaoxin", 7, 0x1b) => "Wudaokou",
        ("Zhaoxin", 7, 0x3b) => "Lujiazui",
        _ => UNKNOWN,
    };
    (vendor, model)
}

fn other_than_x86(implementer: &str, part: &str) -> (&'static str, &'static str) {
    match (implementer, part) {
        ("0x41", "0xd4f") => ("Nvidia", "Grace"),
        ("0x4e", "0x010") => ("Nvidia", "Vera"),
        ("0x46", "0x001") => ("Fujitsu ARM", "FUJITSU-A64FX"),
        ("0x46", "0x003") => ("Fujitsu ARM", "FUJITSU-MONAKA"),
        ("", _) if cfg!(target_arch = "powerpc64") => ("Generic PPC", UNKNOWN),
        ("", _) if cfg!(target_arch = "riscv64") => ("Generic RV64G", "RV64G"),
        ("", _) => (UNKNOWN, UNKNOWN),
        _ => ("Generic ARM", "ARM 64-bit"),
    }
}
