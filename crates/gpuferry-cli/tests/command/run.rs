//! `run` gives the right values.

use std::os::unix::fs::PermissionsExt;

use crate::shell::{Shell, dict, npy};

#[test]
fn copy_takes_every_type_in_either_byte_order() {
    let shell = Shell::new();
    for (code, size, number) in [
        ("b1", 1, 1),
        ("i2", 2, 2),
        ("u8", 8, 8),
        ("f2", 2, 2),
        ("f16", 16, 16),
        ("c8", 8, 4),
        ("c32", 32, 16),
    ] {
        let little: Vec<u8> = (0..5 * size).collect();
        let big: Vec<u8> =
            little.chunks(number).flat_map(|number| number.iter().rev().copied()).collect();
        for (order, data) in [('<', &little), ('>', &big)] {
            shell.save("in.npy", &format!("{order}{code}"), "(5,)", data);
            shell.json("run copy in.npy -o out.npy");
            let descr = format!("{}{code}", if size == 1 { '|' } else { '<' });
            assert_eq!(shell.load("out.npy"), (dict(&descr, false, "(5,)"), little.clone()));
        }
    }
}

#[test]
fn headers_of_every_numpy_release_are_read() {
    let shell = Shell::new();
    for (version, header) in [
        (1, "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 1L), }"),
        (1, "{u'shape': (2, 1), u'fortran_order': False, u'descr': u'<i2'}   "),
        (2, "{\"descr\":\"=i2\",\"fortran_order\":True,\"shape\":(2,1,)}"),
        (3, "{'descr': '<i2',\n 'fortran_order': False,\n 'shape': (2, 1)}"),
    ] {
        shell.write("in.npy", &npy(version, header, &[1, 0, 2, 0]));
        shell.json("run copy in.npy -o out.npy");
        assert_eq!(shell.load("out.npy"), (dict("<i2", false, "(2, 1)"), vec![1i16, 2]));
    }
}

#[test]
fn add_wraps_integers_and_keeps_special_floats() {
    let shell = Shell::new();
    shell.save("a.npy", "|i1", "(2,)", &[127i8, -5]);
    shell.json("run add a.npy a.npy -o c.npy");
    assert_eq!(shell.load::<i8>("c.npy").1, [-2, -10]);

    shell.save("a.npy", "<c8", "(2,)", &[f32::INFINITY, 1e-40, -0.0, f32::NAN]);
    shell.json("run add a.npy a.npy -o c.npy");
    assert_eq!(
        format!("{:?}", shell.load::<f32>("c.npy").1),
        format!("{:?}", [f32::INFINITY, 2.0 * 1e-40, -0.0, f32::NAN])
    );
}

#[test]
fn add_takes_any_mix_of_memory_orders() {
    let shell = Shell::new();
    shell.save("c.npy", "<i4", "(2, 3)", &[1, 2, 3, 4, 5, 6]);
    shell.write(
        "f.npy",
        &npy(
            1,
            &dict(">i4", true, "(2, 3)"),
            &[10, 40, 20, 50, 30, 60].map(i32::to_be_bytes).concat(),
        ),
    );
    shell.json("run add f.npy c.npy -o out.npy");
    assert_eq!(shell.load("out.npy"), (dict("<i4", false, "(2, 3)"), vec![11, 22, 33, 44, 55, 66]));
    shell.json("run add f.npy f.npy -o out.npy");
    assert_eq!(
        shell.load("out.npy"),
        (dict("<i4", true, "(2, 3)"), vec![20, 80, 40, 100, 60, 120])
    );
    assert_eq!(shell.files(), ["c.npy", "f.npy", "out.npy"]);
}

#[test]
fn empty_and_single_values_keep_their_shapes() {
    let shell = Shell::new();
    for (shape, values) in [("(0,)", &[][..]), ("(3, 0, 5)", &[]), ("()", &[2.5f64])] {
        for options in ["", "--chunk-rows 2"] {
            shell.write("in.npy", &npy(1, &dict("<f8", true, shape), bytemuck::cast_slice(values)));
            shell.json(&format!("run add in.npy in.npy -o out.npy {options}"));
            assert_eq!(
                shell.load("out.npy"),
                (dict("<f8", false, shape), values.iter().map(|x| x * 2.0).collect())
            );
        }
    }
}

#[test]
fn files_of_many_chunks_stay_within_the_budget_and_may_replace_an_input() {
    let shell = Shell::new();
    let values: Vec<u32> = (0..35_000_007).collect();
    shell.save("a.npy", "<u4", "(5000001, 7)", &values);
    let report = shell.json("run add a.npy a.npy -o a.npy --device-budget 4MiB");
    assert!(report["results"][1]["device_bytes"].as_u64().unwrap() <= 4 << 20);
    assert!(shell.load::<u32>("a.npy").1.into_iter().eq(values.iter().map(|x| 2 * x)));
    let report = shell.json("run copy a.npy -o a.npy --chunk-rows 1000000");
    assert_eq!((&report["results"][1]["chunks"], shell.files()), (&6.into(), vec!["a.npy".into()]));
}

#[test]
fn an_output_keeps_its_link_and_its_permissions() {
    let shell = Shell::new();
    shell.save("in.npy", "|u1", "(1,)", &[7u8]);
    shell.write("real.npy", b"old");
    std::fs::set_permissions(shell.path("real.npy"), PermissionsExt::from_mode(0o640)).unwrap();
    std::os::unix::fs::symlink("real.npy", shell.path("link.npy")).unwrap();
    shell.json("run copy in.npy -o link.npy");
    assert_eq!(shell.load::<u8>("real.npy").1, [7]);
    assert_eq!(shell.path("real.npy").metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_region_moves_only_its_elements() {
    let shell = Shell::new();
    shell.save("c.npy", "<i4", "(2, 3)", &[1, 2, 3, 4, 5, 6]);
    let columns = [10, 40, 20, 50, 30, 60].map(i32::to_be_bytes).concat();
    shell.write("f.npy", &npy(1, &dict(">i4", true, "(2, 3)"), &columns));
    for (region, shape, expected) in [
        ("::-1,::2", "(2, 2)", &[44, 66, 11, 33][..]),
        ("-1:", "(1, 3)", &[44, 55, 66]),
        ("...,1", "(2,)", &[22, 55]),
        ("1,2", "()", &[66]),
        (":,7:", "(2, 0)", &[]),
    ] {
        let report = shell.json(&format!("run add c.npy f.npy -o out.npy --region {region}"));
        assert_eq!(shell.load("out.npy"), (dict("<i4", false, shape), expected.to_vec()));
        assert_eq!(report["results"][1]["bytes"], 3 * size_of_val(expected));
    }
}

#[test]
fn seeded_regions_of_up_to_ten_axes_are_read_in_either_order_of_bytes_and_axes() {
    let (shell, mut rng) = (Shell::new(), fastrand::Rng::with_seed(3));
    for rank in (1..=10).flat_map(|rank| [rank; 3]) {
        let (is_swapped, is_fortran) = (rng.bool(), rng.bool());
        // Each complex element holds its place in the file twice.
        let to_bytes = if is_swapped { u32::to_be_bytes } else { u32::to_le_bytes };
        let data = Vec::from_iter((0..3u32.pow(rank)).flat_map(|at| [at, !at]).flat_map(to_bytes));
        let shape = format!("({})", "3, ".repeat(rank as usize));
        let header = dict(if is_swapped { ">c8" } else { "<c8" }, is_fortran, &shape);
        shell.write("in.npy", &npy(1, &header, &data));

        let slices = [("::2", [0, 2]), ("1:", [1, 2]), ("::-2", [2, 0]), ("1::-1", [1, 0])];
        let picks = Vec::from_iter((0..rank).map(|_| slices[rng.usize(..slices.len())]));
        let region = Vec::from_iter(picks.iter().map(|pick| pick.0)).join(",");
        let options = if rng.bool() { "--chunk-rows 1" } else { "" };
        shell.json(&format!("run copy in.npy -o out.npy --region {region} {options}"));

        // The output keeps the input's order of axes, of which the slowest comes first here.
        let slowest_first: Vec<_> =
            if is_fortran { picks.into_iter().rev().collect() } else { picks };
        let places = slowest_first.iter().fold(vec![0u32], |outer, (_, indices)| {
            outer.iter().flat_map(|place| indices.map(|index| 3 * place + index)).collect()
        });
        let expected = Vec::from_iter(places.into_iter().flat_map(|at| [at, !at]));
        assert_eq!(shell.load::<u32>("out.npy").1, expected, "{header} {region}");
    }
}

#[test]
fn smooth_repeats_the_edge_whatever_the_chunks() {
    let shell = Shell::new();
    shell.save("a.npy", "|i1", "(4, 2)", &[3i8, 127, 6, 127, -9, 127, 0, 124]);
    for options in ["", "--chunk-rows 1", "--chunk-rows 3", "--chunk-rows 2 --halo 99"] {
        shell.json(&format!("run smooth a.npy -o b.npy {options}"));
        let expected = vec![4f32, 127.0, 0.0, 127.0, -1.0, 126.0, -3.0, 125.0];
        assert_eq!(shell.load("b.npy"), (dict("<f4", false, "(4, 2)"), expected));
    }
    for (shape, values) in
        [("(3, 0, 5)", &[][..]), ("(0,)", &[]), ("()", &[2.5f32]), ("(1,)", &[2.5])]
    {
        shell.save("a.npy", "<f4", shape, values);
        shell.json("run smooth a.npy -o b.npy");
        assert_eq!(shell.load("b.npy"), (dict("<f4", false, shape), values.to_vec()));
    }
}

#[test]
fn halos_reach_across_default_chunks() {
    let shell = Shell::new();
    let values: Vec<u64> = (0..20_000_000).map(|at| 3 * (at / 1000)).collect();
    shell.save("a.npy", "<u8", "(20000, 1000)", &values);
    shell.json("run smooth a.npy -o b.npy --region ::-1,1:");
    let means =
        (0..20_000).rev().map(|row| 3 * row + i32::from(row == 0) - i32::from(row == 19_999));
    assert!(shell.load::<f32>("b.npy").1.into_iter().eq(means.flat_map(|mean| [mean as f32; 999])));
}

#[test]
fn flags_and_variables_are_read_as_people_paste_them() {
    let shell = Shell::new();
    shell.save("a.npy", "<f4", "(4,)", &[1f32, 2.0, 3.0, 4.0]);
    let variables = r#"export GPUFERRY_DEVICE='"CPU" ' GPUFERRY_CHECK=' Off' GPUFERRY_SHUFFLE=no"#;
    let line = "run Copy a.npy -o b.npy --device-budget ' 64MB' --chunk-rows '1e3 ' --halo ' 0' \
                --out-dtype ' np.float32' --region '“−2:”'";
    for trace in ["false", "' 0'", r#""$(printf '"t.json"\r')""#] {
        let output = shell.command(&format!("{variables} GPUFERRY_TRACE={trace}"), line).output();
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    }
    assert_eq!(shell.load::<f32>("b.npy").1, [3.0, 4.0]);
    assert_eq!(shell.files(), ["a.npy", "b.npy", "t.json"]);
}
