//! `UCX_TLS`: which of the built-in transports to use.

use super::List;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Builtin {
    Shm,
    Rc,
    Tcp,
    Loopback,
}

impl Builtin {
    /// In the order of a context's domains.
    pub(super) const ALL: [Self; 4] = [Self::Shm, Self::Rc, Self::Tcp, Self::Loopback];

    pub(super) fn name(self) -> &'static str {
        self.names()[0]
    }

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Shm => &["shm", "sm", "mm", "posix"],
            Self::Rc => &["rc", "rc_verbs", "rc_v", "ib"],
            Self::Tcp => &["tcp"],
            Self::Loopback => &["self"],
        }
    }

    /// Variants in UCX that this stands in for. Excluding one leaves it, as UCX leaves the others.
    fn variants(self) -> &'static [&'static str] {
        match self {
            Self::Shm => &["sysv"],
            Self::Rc => &["rc_x", "rc_mlx5"],
            Self::Tcp | Self::Loopback => &[],
        }
    }
}

/// Transports of UCX that have no equivalent here.
const FOREIGN: &[&str] = &[
    "cma",
    "knem",
    "xpmem",
    "ud",
    "ud_v",
    "ud_x",
    "ud_verbs",
    "ud_mlx5",
    "dc",
    "dc_x",
    "dc_mlx5",
    "gga",
    "gga_mlx5",
    "rc_gda",
    "srd",
    "cuda",
    "cuda_copy",
    "cuda_cpy",
    "cuda_ipc",
    "gdr_copy",
    "rocm",
    "rocm_copy",
    "rocm_ipc",
    "rocm_gdr",
    "ze",
    "ze_copy",
    "ze_ipc",
    "gaudi",
    "ugni",
    "ugni_smsg",
    "ugni_udt",
    "ugni_rdma",
    "cm",
    "rdmacm",
    "sockcm",
];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Selection {
    chosen: Vec<Builtin>,
    by_name: bool,
}

impl Selection {
    /// The result is never empty.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let (names, excluding) = match List::parse(text)? {
            List::Unset => (vec!["all"], false),
            List::Only(names) => (names, false),
            List::AllBut(names) => (names, true),
        };
        let names = names.into_iter().map(known_name).collect::<Result<Vec<_>, _>>()?;
        let has_any = |of: &[&str]| names.iter().any(|name| of.contains(&name.as_str()));
        let is_chosen = |it: &Builtin| {
            let named = has_any(&["all"]) || has_any(it.names());
            if excluding { !named } else { named || has_any(it.variants()) }
        };
        let chosen: Vec<_> = Builtin::ALL.into_iter().filter(is_chosen).collect();
        if chosen.is_empty() {
            return Err(format!("that leaves none of the transports of rucx; {}", right_names()));
        }
        Ok(Self { chosen, by_name: !excluding && !has_any(&["all"]) })
    }

    pub(super) fn contains(&self, transport: Builtin) -> bool {
        self.chosen.contains(&transport)
    }

    /// Whether each chosen transport was asked for, so that its absence deserves a warning.
    pub(super) fn is_by_name(&self) -> bool {
        self.by_name
    }
}

fn known_name(written: &str) -> Result<String, String> {
    // In UCX, `\` turns off aliases and `:aux` keeps a transport for wireup.
    let lower = written.to_ascii_lowercase();
    let name = lower.trim_start_matches('\\').trim_end_matches(":aux");
    let is_ours = |it: &Builtin| it.names().contains(&name) || it.variants().contains(&name);
    if name == "all" || FOREIGN.contains(&name) || Builtin::ALL.iter().any(is_ours) {
        Ok(name.to_owned())
    } else {
        Err(format!("{written:?} is not a transport; {}", right_names()))
    }
}

fn right_names() -> String {
    let each = Builtin::ALL.map(|it| match &[it.names(), it.variants()].concat()[1..] {
        [] => it.name().to_owned(),
        others => format!("{} (or {})", it.name(), others.join(", ")),
    });
    format!("choose from {} and all, or start with ^ to exclude", each.join(", "))
}
