//! Races that must not compile. Each has a twin that differs only in the race, and does.

#[test]
fn races_do_not_compile() {
    let programs = trybuild::TestCases::new();
    programs.compile_fail("tests/misuse/rejected/*.rs");
    programs.pass("tests/misuse/accepted/*.rs");
}
