//! Where settings come from, which of them wins, and what becomes of a wrong one.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fmt,
    path::{Path, PathBuf},
};

use super::{
    Config, file, invalid,
    list::{advice, near_miss},
    transports::Builtin,
    variables::{self, Scope, VARIABLES},
};
use crate::{Error, ErrorKind, Result};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// Nobody chose it.
    Default,
    /// This line of this file.
    File(PathBuf, usize),
    /// An environment variable.
    Environment,
    /// A call.
    Program,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Environment => f.write_str("environment"),
            Self::Program => f.write_str("program"),
        }
    }
}

/// One row of [`Config::settings`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The variable's name.
    pub name: String,
    /// As it was written.
    pub value: String,
    /// Who wrote it.
    pub source: Source,
    /// Whether it has no effect: rucx lacks the setting, or the value is wrong.
    pub is_ignored: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Given {
    value: String,
    source: Source,
    /// Why it wasn't applied, if it is wrong.
    problem: Option<String>,
}

/// What files and the environment say. Only the last value of each variable is ever checked, so a
/// user can overrule a site's wrong one.
#[derive(Debug, Default)]
pub(super) struct Found {
    values: BTreeMap<String, (OsString, Source)>,
    pub(super) warnings: Vec<String>,
}

impl Found {
    pub(super) fn add(&mut self, name: &str, value: OsString, source: Source) {
        if value.to_str().is_none_or(|text| !plain(text).is_empty()) {
            let name = variables::find(name).map_or(name, |variable| variable.name);
            self.values.insert(name.to_owned(), (value, source));
        }
    }

    /// Takes the variables that are named as settings are, after `prefix`.
    pub(super) fn add_environment(&mut self, all: &[(OsString, OsString)], prefix: &str) {
        for (name, value) in all {
            let name = name.to_string_lossy();
            if let Some(name) = name.strip_prefix(prefix).filter(|name| is_setting(name)) {
                self.add(name, value.clone(), Source::Environment);
            }
        }
    }
}

pub(super) fn is_setting(name: &str) -> bool {
    name.starts_with("UCX_") || name.starts_with("RUCX_")
}

/// Without the spaces and quotes around it. Not everything that sets variables is a shell.
fn plain(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(value, str::trim)
}

fn describe(name: &str, value: &str, source: &Source, problem: &str) -> String {
    match source {
        Source::File(..) => format!("{source}: {name}={value:?}: {problem}"),
        _ => format!("{name}={value:?}: {problem}"),
    }
}

impl Config {
    /// Applies the `ucx.conf` files, `file`, the environment, and its variables that start with
    /// `<prefix>_`, in rising precedence. After an error the rest has been applied, so the log can
    /// be started. Public for `ucp-capi` only.
    #[doc(hidden)]
    pub fn read(&mut self, file: Option<&Path>, prefix: Option<&str>) -> Result<()> {
        let mut found = Found::default();
        for path in file::find() {
            if let Err(error) = file::read(&path, &mut found) {
                found.warnings.push(error.to_string());
            }
        }
        let read = file.map_or(Ok(()), |path| file::read(path, &mut found));
        let environment: Vec<_> = env::vars_os().collect();
        found.add_environment(&environment, "");
        if let Some(prefix) = prefix {
            found.add_environment(&environment, &format!("{prefix}_"));
        }
        let applied = self.apply(found);
        read.and(applied)
    }

    pub(super) fn apply(&mut self, found: Found) -> Result<()> {
        self.warnings.extend(found.warnings);
        let mut outcome = Ok(());
        for (name, (value, source)) in found.values {
            let applied = self.apply_one(name, &value, source);
            outcome = outcome.and(applied);
        }
        outcome
    }

    fn apply_one(&mut self, name: String, value: &OsString, source: Source) -> Result<()> {
        let text = value.to_string_lossy();
        let mut given = Given { value: plain(&text).to_owned(), source, problem: None };
        let describe = |problem: &str| describe(&name, &given.value, &given.source, problem);
        let Some(variable) = variables::find(&name) else {
            // UCX has hundreds that we lack, so only one that is very close to ours is a mistake.
            if name.starts_with("RUCX_") || near_miss(&name, variables::names(), 1).is_some() {
                let advice = advice(&name, variables::names());
                self.warnings.push(describe(&format!("that is not a setting of rucx{advice}")));
            }
            self.given.insert(name, given);
            return Ok(());
        };
        if let (Scope::Transports | Scope::Devices, "^") = (variable.scope, &*given.value) {
            self.warnings.push(describe("`^` has no names after it, so nothing is left out"));
        }
        let applied = match value.to_str() {
            Some(_) => (variable.apply)(self.clone(), &given.value).map_err(|it| describe(&it)),
            None => Err(format!("{name}={value:?} is not UTF-8")),
        };
        match (applied, variable.scope) {
            (Ok(changed), _) => *self = changed,
            (Err(problem), Scope::Only(_)) => given.problem = Some(problem),
            (Err(problem), Scope::Log) => {
                self.warnings.push(problem.clone());
                given.problem = Some(problem);
            }
            (Err(problem), _) => return Err(invalid(problem)),
        }
        self.given.insert(name, given);
        Ok(())
    }

    /// [`set`](Self::set), with the source to show. Public for `ucp-capi` only.
    #[doc(hidden)]
    pub fn set_from(&mut self, name: &str, value: &str, source: Source) -> Result<()> {
        let Some(variable) = variables::find(name) else {
            let (advice, right) =
                (advice(name, variables::names()), Vec::from_iter(Self::variables()));
            let message =
                format!("{name:?} is not a setting of rucx{advice}; it has {}", right.join(", "));
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let (name, text) = (variable.name, plain(value));
        if !text.is_empty() {
            *self = (variable.check_list(text, &self.own_transports()))
                .and_then(|()| (variable.apply)(self.clone(), text))
                .map_err(|problem| invalid(describe(name, value, &source, &problem)))?;
            self.given.insert(name.into(), Given { value: text.into(), source, problem: None });
        }
        Ok(())
    }

    /// [`set`](Self::set), which also takes the variables of UCX that have no meaning here, and
    /// remembers them. Public for `ucp-capi` only.
    #[doc(hidden)]
    pub fn modify(&mut self, name: &str, value: &str) -> Result<()> {
        if variables::find(name).is_some() || !name.starts_with("UCX_") {
            return self.set(name, value);
        }
        let (text, source) = (plain(value), Source::Program);
        if !text.is_empty() {
            variables::check_ignored(name, text)
                .map_err(|problem| invalid(describe(name, value, &source, &problem)))?;
        }
        self.given.insert(name.into(), Given { value: text.into(), source, problem: None });
        Ok(())
    }

    /// Every setting with its value, and then the variables that were given and have no meaning
    /// here. It knows nothing of the builder's methods. Public for the command only.
    #[doc(hidden)]
    pub fn settings(&self) -> Vec<Setting> {
        let setting = |name: &str, given: &Given| Setting {
            name: name.to_owned(),
            value: given.value.clone(),
            source: given.source.clone(),
            is_ignored: given.problem.is_some() || variables::find(name).is_none(),
        };
        let ours = VARIABLES.iter().map(|it| {
            let default =
                Given { value: it.default.into(), source: Source::Default, problem: None };
            setting(it.name, self.given.get(it.name).unwrap_or(&default))
        });
        let others = self.given.iter().filter(|(name, _)| variables::find(name).is_none());
        ours.chain(others.map(|(name, given)| setting(name, given))).collect()
    }

    /// Whether a file, the environment or [`set`](Self::set) gave this variable. Public for the
    /// command only.
    #[doc(hidden)]
    pub fn is_given(&self, name: &str) -> bool {
        self.given.get(name).is_some_and(|given| given.source != Source::Default)
    }

    /// A message about a variable's value, which names the file that it came from.
    pub(super) fn about(&self, name: &str, value: &str, problem: &str) -> String {
        let given = self.given.get(name).filter(|given| given.value == value);
        describe(name, value, given.map_or(&Source::Program, |given| &given.source), problem)
    }

    pub(super) fn wrong_values_for(&self, transport: Builtin) -> impl Iterator<Item = &str> {
        let variables = VARIABLES.iter().filter(move |it| it.scope == Scope::Only(transport));
        variables.filter_map(|variable| self.given.get(variable.name)?.problem.as_deref())
    }
}
