//! Misuse of buffers that must not compile, as documentation tests of `rucx`.
//!
//! Each case is built twice from the same lines: the `right` ending must compile, so the `wrong` one
//! can fail for no other reason than itself. Rustdoc compares the error codes only where unstable
//! features are on, as in `.ci/sanitizer`.

macro_rules! cases {
    ($($name:ident $code:literal { $($setup:tt)* } wrong { $($wrong:tt)* } right { $($right:tt)* })*) => {$(
        #[doc = cases!(@block concat!("compile_fail,", $code), $($setup)* $($wrong)*)]
        #[doc = cases!(@block "no_run", $($setup)* $($right)*)]
        mod $name {}
    )*};
    (@block $mode:expr, $($body:tt)*) => {
        concat!(
            "```", $mode, "\n",
            "fn case(context: rucx::Context, worker: rucx::Worker, endpoint: rucx::Endpoint, ",
            "key: rucx::RemoteKey, region: rucx::Region) -> rucx::Result<()> {\n",
            stringify!($($body)*),
            "\nOk(()) }\n```"
        )
    };
}

cases! {
    a_lent_vector_cannot_be_changed "E0382" {
        let mut data = vec![0; 8];
        let transfer = endpoint.start_put(data, &key, 0)?;
    }
    wrong { data[0] = 1; }
    right { transfer.wait(rucx::Deadline::NEVER)?[0] = 1; }

    a_buffer_cannot_be_read_while_a_get_fills_it "E0382" {
        let buffer = context.buffer(8)?;
        let transfer = endpoint.start_get(buffer, &key, 0)?;
    }
    wrong { let _first = buffer[0]; }
    right { let _first = transfer.wait(rucx::Deadline::NEVER)?[0]; }

    a_borrowed_slice_cannot_be_lent "E0277" { let data = [0u8; 8]; }
    wrong { endpoint.start_put(&data[..], &key, 0)?; }
    right { endpoint.start_put(data.to_vec(), &key, 0)?; }

    a_transfer_gives_its_buffer_back_once "E0382" {
        let transfer = endpoint.start_get(vec![0; 8], &key, 0)?;
        let buffer = transfer.wait(rucx::Deadline::NEVER)?;
    }
    wrong { transfer.wait(rucx::Deadline::NEVER)?; }
    right { drop(buffer); }

    a_registered_vector_cannot_be_read "E0382" {
        let memory = vec![0; 8];
        let region = context.register(memory, rucx::Rights::ALL)?;
    }
    wrong { let _first = memory[0]; }
    right { let _first = region.unregister().unwrap()[0]; }

    a_region_yields_no_slice "E0308" {}
    wrong { let _bytes: &[u8] = &region; }
    right { let _bytes: [u8; 8] = region.load(0)?; }

    a_region_yields_no_type_with_invalid_values "E0277" {}
    wrong { let _flag: bool = region.load(0)?; }
    right { let _flag: u8 = region.load(0)?; }

    a_raw_put_needs_unsafe "E0133" { let data = b"static".as_ptr(); }
    wrong { endpoint.put_raw(data, 6, &key, 0)?; }
    right { unsafe { endpoint.put_raw(data, 6, &key, 0) }?; }

    a_raw_get_needs_unsafe "E0133" {}
    wrong { endpoint.get_raw(region.as_ptr(), 8, &key, 0)?; }
    right { unsafe { endpoint.get_raw(region.as_ptr(), 8, &key, 0) }?; }

    a_raw_registration_needs_unsafe "E0133" {
        let builder = context.region_builder(rucx::Rights::ALL);
    }
    wrong { builder.register_raw(region.as_ptr(), 8)?; }
    right { unsafe { builder.register_raw(region.as_ptr(), 8) }?; }

    a_messages_bytes_cannot_outlive_their_handler "E0521" {
        let (sender, _receiver) = std::sync::mpsc::channel();
    }
    wrong { worker.on_message(1, move |message| sender.send(message.data()).unwrap()); }
    right { worker.on_message(1, move |message| sender.send(message.take_data()).unwrap()); }

    a_callback_cannot_borrow_from_the_stack "E0373" {
        let (name, request) = (String::new(), endpoint.start_flush(rucx::FlushMode::Remote)?);
    }
    wrong { request.on_complete(&worker, |_| assert!(name.is_empty())); }
    right { request.on_complete(&worker, move |_| assert!(name.is_empty())); }
}
