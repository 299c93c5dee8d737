//! Has a C compiler check every struct and constant against UCX's headers.

use std::{
    env,
    fmt::Write as _,
    io::Write as _,
    process::{Command, Stdio},
};

use super::{CONSTANTS, LAYOUTS, Status};

/// C source that compiles only if the headers agree with us. An older header may lack what is new,
/// and so end a struct early.
fn assertions() -> String {
    let mut source = "#include <ucp/api/ucp.h>\n".to_owned();
    let mut assert = |is_new: bool, claim: String| {
        let oldest = if is_new { 22 } else { 13 };
        let _ = writeln!(
            source,
            "#if UCP_API_MINOR >= {oldest}\n_Static_assert({claim}, \"{claim}\");\n#endif"
        );
    };
    assert(false, format!("sizeof(ucs_status_t) == {}", size_of::<Status>()));
    for &(name, value, is_new) in CONSTANTS {
        assert(is_new, format!("{name} == {value}"));
    }
    for &(name, size, is_new, fields) in LAYOUTS {
        let has_grown = fields.iter().any(|field| field.3);
        assert(is_new || has_grown, format!("sizeof({name}) == {size}"));
        for &(field, offset, size, is_new_field) in fields {
            assert(is_new || is_new_field, format!("offsetof({name}, {field}) == {offset}"));
            assert(is_new || is_new_field, format!("sizeof((({name} *)0)->{field}) == {size}"));
        }
    }
    source
}

fn compile(source: &str, include: &std::path::Path) -> Result<(), String> {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-", "-I"])
        .arg(include)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
#[ignore = "needs a C compiler, and UCX's headers in the directories of TEST_UCX_INCLUDES"]
fn structs_and_constants_match_the_headers() {
    let includes = env::var_os("TEST_UCX_INCLUDES").expect("TEST_UCX_INCLUDES");
    for include in env::split_paths(&includes) {
        assert!(include.join("ucp/api/ucp.h").exists(), "no header in {include:?}");
        compile(&assertions(), &include).unwrap_or_else(|errors| panic!("{include:?}: {errors}"));
        let wrong = assertions().replace("UCS_INPROGRESS == 1", "UCS_INPROGRESS == 2");
        assert!(compile(&wrong, &include).is_err(), "a wrong constant passed");
    }
}
