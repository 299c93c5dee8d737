//! `UCX_TLS`: which transports to use.

use super::list::{List, advice};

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
            Self::Shm => &["shm", "sm", "mm"],
            Self::Rc => &["rc", "rc_verbs", "rc_v", "ib"],
            Self::Tcp => &["tcp"],
            Self::Loopback => &["self"],
        }
    }

    /// Variants in UCX that this stands in for. Excluding one leaves it, as UCX leaves the others.
    fn variants(self) -> &'static [&'static str] {
        match self {
            Self::Shm => &["posix", "sysv", "cma", "knem", "xpmem"],
            Self::Rc => &["rc_x", "rc_mlx5"],
            Self::Tcp | Self::Loopback => &[],
        }
    }
}

/// UCX's other transports for the adapters that RC runs on.
const OTHER_RDMA: &[&str] = &["ud", "ud_v", "ud_x", "ud_verbs", "ud_mlx5", "dc", "dc_x", "dc_mlx5"];

/// Transports of UCX that have no equivalent here, by the part of their names before any `_`.
const FOREIGN: &[&str] =
    &["gga", "srd", "efa", "cuda", "gdr", "rocm", "ze", "gaudi", "ugni", "cm", "rdmacm", "sockcm"];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Selection {
    chosen: Vec<Builtin>,
    /// The program's own transports that are left out.
    excluded: Vec<String>,
    by_name: bool,
    /// UCX's `cma` is among them.
    pub(super) reads_peers: bool,
    /// One for each name that isn't honoured as it stands.
    pub(super) warnings: Vec<String>,
}

impl Selection {
    /// `own` names the transports that the program added. A list of built-in ones alone leaves
    /// those in use. The result is never empty.
    pub(super) fn parse(text: &str, own: &[&str]) -> Result<Self, String> {
        let (written, excluding) = match List::parse(text) {
            List::Unset => (vec!["all"], false),
            List::Only(names) => (names, false),
            List::AllBut(names) => (names, true),
        };
        let names: Vec<_> = written.iter().map(|name| Name::parse(name)).collect();
        let has_any = |of: &[&str]| names.iter().any(|name| of.contains(&&*name.plain));
        let is_chosen = |it: &Builtin| {
            let named = has_any(&["all"]) || has_any(it.names());
            match (it, excluding) {
                // Without both of these, UCX has no shared memory that carries messages.
                (Builtin::Shm, true) => !(named || has_any(&["posix"]) && has_any(&["sysv"])),
                (_, true) => !named,
                (Builtin::Rc, false) if names.iter().any(Name::needs_rc) => true,
                (_, false) => named || has_any(it.variants()),
            }
        };
        let chosen: Vec<_> = Builtin::ALL.into_iter().filter(is_chosen).collect();
        // A program may replace a built-in transport with its own of the same name.
        let is_builtin = |name: &str| Builtin::ALL.iter().any(|it| it.names().contains(&name));
        let is_named = |name: &str| !is_builtin(name) && has_any(&[&name.to_ascii_lowercase()]);
        let excluded: Vec<_> =
            own.iter().filter(|name| excluding && is_named(name)).map(|&it| it.into()).collect();
        let warnings: Vec<_> = names.iter().filter_map(|it| it.warning(excluding, own)).collect();
        let keeps_own = |name: &&str| is_named(name) != excluding;
        if chosen.is_empty() && !own.iter().any(keeps_own) {
            let nothing =
                format!("that leaves none of the transports of rucx; {}", right_names(own));
            return Err([warnings, vec![nothing]].concat().join("; "));
        }
        // In UCX, `mm` stands for the others of its kind alone.
        let reads_peers = has_any(&["cma", "sm", "shm", "all"]) != excluding;
        Ok(Self {
            chosen,
            excluded,
            by_name: !excluding && !has_any(&["all"]),
            reads_peers,
            warnings,
        })
    }

    pub(super) fn contains(&self, transport: Builtin) -> bool {
        self.chosen.contains(&transport)
    }

    pub(super) fn excludes_own(&self, name: &str) -> bool {
        self.excluded.iter().any(|excluded| excluded == name)
    }

    /// Whether each chosen transport was asked for, so that its absence deserves a warning.
    pub(super) fn is_by_name(&self) -> bool {
        self.by_name
    }
}

struct Name<'a> {
    written: &'a str,
    plain: String,
    /// UCX would use it only to set up connections.
    is_auxiliary: bool,
}

impl<'a> Name<'a> {
    fn parse(written: &'a str) -> Self {
        // In UCX, `\` turns off aliases.
        let lower = written.trim_start_matches('\\').to_ascii_lowercase();
        let plain = lower.trim_end_matches(":aux").to_owned();
        Self { written, is_auxiliary: plain != lower, plain }
    }

    fn needs_rc(&self) -> bool {
        OTHER_RDMA.contains(&&*self.plain) && !self.is_auxiliary
    }

    fn warning(&self, excluding: bool, own: &[&str]) -> Option<String> {
        let (written, plain) = (self.written, &*self.plain);
        let ours = Builtin::ALL.into_iter().flat_map(|it| [it.names(), it.variants()].concat());
        let ours: Vec<_> = ours.chain(["all"]).chain(own.iter().copied()).collect();
        let family = plain.split('_').next().unwrap_or(plain);
        let is_ucx = OTHER_RDMA.contains(&plain) || FOREIGN.contains(&family) || plain == "rc_gda";
        let is_ours = ours.iter().any(|name| name.eq_ignore_ascii_case(plain));
        if is_ours || is_ucx && (excluding || self.is_auxiliary) {
            None
        } else if self.needs_rc() {
            Some(format!("rucx has no {written:?}, and uses rc in its place"))
        } else if is_ucx {
            Some(format!("rucx has no {written:?}, and goes without it"))
        } else {
            Some(format!("{written:?} is not a transport{}", advice(plain, ours)))
        }
    }
}

fn right_names(own: &[&str]) -> String {
    let each = Builtin::ALL.map(|it| match &[it.names(), it.variants()].concat()[1..] {
        [] => it.name().to_owned(),
        others => format!("{} (or {})", it.name(), others.join(", ")),
    });
    let each: Vec<_> = each.iter().map(String::as_str).chain(own.iter().copied()).collect();
    format!("choose from {} and all, or start with ^ to exclude", each.join(", "))
}
