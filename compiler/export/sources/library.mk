# Builds $name with a C compiler alone. Link programs with lib$name.a and $libraries
$name.folder := $$(dir $$(lastword $$(MAKEFILE_LIST)))
$name.objects := $$(addprefix $$($name.folder),$objects)
$name.built := $$(addprefix $$($name.folder),$name.checksum $name.o lib$name.a lib$name.so)

all: $$($name.built)

# A new export is noticed by its content, as `unzip` gives every file the same old date.
$$($name.folder)$name.checksum: $$(addprefix $$($name.folder),$name.c $name.h) $$($name.objects) always
	@sum=$$$$(cat $$(filter-out always,$$^) | cksum) && { grep -qsx "$$$$sum" $$@ || echo "$$$$sum" > $$@; }

$$($name.folder)$name.o: $$($name.folder)$name.c $$($name.folder)$name.checksum
	$$(CC) $$(CPPFLAGS) $$(CFLAGS) -fPIC -pthread -c -o $$@ $$<

$$($name.folder)lib$name.a: $$($name.folder)$name.o $$($name.objects)
	rm -f $$@
	$$(AR) rcs $$@ $$^

$$($name.folder)lib$name.so: $$($name.folder)$name.o $$($name.objects)
	$$(CC) $$(CFLAGS) $$(LDFLAGS) -shared -o $$@ $$^ $libraries

clean::
	rm -f $$($name.built)
