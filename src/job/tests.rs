//! A job against a scripted launcher.

#[test]
fn any_answers_decode_or_fail_cleanly() {
    super::fuzz(b"cmd=get_result value=2-00\ncmd=get_result value=ff");
}
